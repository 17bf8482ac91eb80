//! Prints the report, on Linux or on a board.
#![cfg_attr(target_os = "none", no_std, no_main)]

const LOG: &str = include_str!("../station.log");

#[cfg(target_os = "none")]
mod board;

#[cfg(not(target_os = "none"))]
fn main() {
    let mut text = String::new();
    weather::report(LOG, &mut text).unwrap();
    print!("{text}");
}
