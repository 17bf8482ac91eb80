"""Reading machine code, so that checks judge what will run, whatever made it."""
