"""Open models, apply the measures to them, and write the results up."""
