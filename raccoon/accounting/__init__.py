"""Records of finished work, and the formats that they are read from and written in."""
