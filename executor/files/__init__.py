"""Jobs on files. The client drives them, round by round."""
