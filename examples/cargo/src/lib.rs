//! Sums up a weather station's log, which has one reading to a line.
#![no_std]

use core::fmt::{self, Write};

#[derive(Debug, PartialEq)]
pub enum Fault {
    Checksum { found: u8 },
    Syntax,
}

/// The CRC-8 that ends each line.
pub fn checksum(bytes: &[u8]) -> u8 {
    let step = |crc: u8, _| if crc & 0x80 == 0 { crc << 1 } else { crc << 1 ^ 0x31 };
    bytes.iter().fold(0xff, |crc, byte| (0..8).fold(crc ^ byte, step))
}

/// Reads a line such as `wind=12*b3`.
pub fn parse(line: &str) -> Result<(&str, i32), Fault> {
    let (body, sum) = line.split_once('*').ok_or(Fault::Syntax)?;
    let found = checksum(body.as_bytes());
    if u8::from_str_radix(sum, 16) != Ok(found) {
        return Err(Fault::Checksum { found });
    }
    let (sensor, value) = body.split_once('=').ok_or(Fault::Syntax)?;
    Ok((sensor, value.parse().map_err(|_| Fault::Syntax)?))
}

/// Writes each faulty line, and the range of each sensor.
pub fn report(log: &str, out: &mut dyn Write) -> fmt::Result {
    let mut ranges = ["heat", "wind"].map(|sensor| (sensor, i32::MAX, i32::MIN));
    for (number, line) in log.lines().enumerate() {
        match parse(line) {
            Ok((sensor, value)) => {
                for (_, low, high) in ranges.iter_mut().filter(|range| range.0 == sensor) {
                    (*low, *high) = (value.min(*low), value.max(*high));
                }
            }
            Err(fault) => writeln!(out, "line {}: {fault:x?}", number + 1)?,
        }
    }
    ranges.iter().try_for_each(|(sensor, low, high)| writeln!(out, "{sensor}: {low:>3} to {high:>3}"))
}
