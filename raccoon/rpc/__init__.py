"""What both ends of the XML-RPC socket agree on."""
