"""The commands. Start-up is most of a command's time, so each imports what is slow only where it is needed."""
