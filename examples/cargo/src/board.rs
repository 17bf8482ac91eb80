//! Start-up and output for Cortex-M and RISC-V. A debugger or qemu serves the calls, by semihosting.

use core::arch::asm;
use core::fmt::{self, Write};

const WRITE_CHARACTER: usize = 0x03;
const EXIT: usize = 0x18;
const SUCCESS: usize = 0x20026;

fn ask_host(operation: usize, argument: usize) {
    unsafe {
        #[cfg(target_arch = "arm")]
        asm!("bkpt 0xab", inout("r0") operation => _, in("r1") argument);
        #[cfg(target_arch = "riscv32")]
        asm!(
            ".balign 16", ".option push", ".option norvc", "slli x0, x0, 31", "ebreak", "srai x0, x0, 7", ".option pop",
            inout("a0") operation => _, in("a1") argument
        );
    }
}

fn exit(reason: usize) -> ! {
    loop {
        ask_host(EXIT, reason);
    }
}

struct Console;

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.as_bytes().iter().for_each(|byte| ask_host(WRITE_CHARACTER, byte as *const u8 as usize));
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn reset() -> ! {
    exit(weather::report(core::hint::black_box(crate::LOG), &mut Console).map_or(0, |()| SUCCESS))
}

#[cfg(target_arch = "arm")]
#[unsafe(link_section = ".vectors")]
#[used]
static RESET_VECTOR: extern "C" fn() -> ! = reset;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    exit(0)
}
