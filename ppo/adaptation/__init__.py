"""The gradient steps of `passopt adapt`: plain fine-tuning, and MAML to make a start for it."""
