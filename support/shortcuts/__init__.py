"""What finds a cue: features, marks and objects."""
