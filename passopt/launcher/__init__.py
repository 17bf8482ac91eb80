"""`passopt cc`: one word in front of the compiler. A build pays for every import, so the heavy ones come late."""
