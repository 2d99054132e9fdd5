"""The daemon. The reactor moves bytes; the wiki, xmlrpc and translate threads do the work."""
