"""What each command does. The command line and the public functions both call these."""
