"""Reading machine code, so that checks see what will run, whatever made it."""
