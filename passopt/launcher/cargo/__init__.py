"""`passopt cargo`: Rust programs, optimised at the call of rustc that links each of them."""
