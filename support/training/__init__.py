"""What a training loop stands on."""
