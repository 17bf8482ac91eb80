"""Object files and linked images, read the same way whatever their format."""
