"""Programs to train and measure on."""
