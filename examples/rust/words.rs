//! A `no_std` library for C to call, as firmware would have it. examples/rust/build takes it through passopt.
#![no_std]

use core::fmt::{self, Write};

unsafe extern "C" {
    safe fn putchar(letter: i32) -> i32;
    safe fn abort() -> !;
}

struct Console;

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().try_for_each(|byte| if putchar(byte.into()) < 0 { Err(fmt::Error) } else { Ok(()) })
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty())
}

/// Prints the commonest word of a C string, and how often it occurs. Returns whether there was one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn print_commonest_word(text: *const core::ffi::c_char) -> bool {
    let Ok(text) = unsafe { core::ffi::CStr::from_ptr(text) }.to_str() else { return false };
    let times = |word: &str| words(text).filter(|other| other.eq_ignore_ascii_case(word)).count();
    words(text).max_by_key(|word| times(word)).is_some_and(|word| writeln!(Console, "{word}: {}", times(word)).is_ok())
}
