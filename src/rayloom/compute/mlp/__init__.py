"""Small networks whose activations never leave the chip: the one part that is written for each device."""
