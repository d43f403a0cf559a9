"""What finds a cue: features, scores, marks and objects; and the report of a diagnosis."""
