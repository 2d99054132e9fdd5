"""The process that delivers mail. It is apart from `raccoon.daemon.mail` so that it starts without Twisted."""
