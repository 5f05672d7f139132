//! What the simulator needs of a cubin: whom it is for, its PTX, and each kernel's registers.

use std::collections::HashMap;

use crate::machine::little_endian;

pub(super) const MAGIC: &[u8] = b"\x7fELF";
pub(super) const HEADER_BYTES: usize = 64;
const SECTION_BYTES: usize = 64;
const CUDA_MACHINE: usize = 190;

pub(super) struct Cubin {
    pub(super) sm: u32,
    /// What ptxas was given, which it keeps under `-lineinfo`.
    pub(super) ptx: Option<String>,
    pub(super) registers: HashMap<String, u32>,
}

fn number(bytes: &[u8], at: usize, length: usize) -> Option<usize> {
    Some(little_endian(bytes.get(at..)?.get(..length)?) as usize)
}

fn text(strings: &[u8], at: usize) -> Option<&[u8]> {
    strings.get(at..)?.split(|&byte| byte == 0).next()
}

/// The size of the file up to the end of its section table, which follows every section.
pub(super) fn size(header: &[u8]) -> Option<usize> {
    let end = number(header, 0x28, 8)?.checked_add(number(header, 0x3c, 2)? * SECTION_BYTES)?;
    (number(header, 0x12, 2)? == CUDA_MACHINE && end < 1 << 32).then_some(end)
}

pub(super) fn parse(file: &[u8]) -> Option<Cubin> {
    let headers: Vec<&[u8]> =
        file.get(number(file, 0x28, 8)?..size(file)?)?.chunks(SECTION_BYTES).collect();
    let contents =
        |header: &[u8]| file.get(number(header, 0x18, 8)?..)?.get(..number(header, 0x20, 8)?);
    let names = contents(headers.get(number(file, 0x3e, 2)?)?)?;
    let section = |name: &str| {
        contents(headers.iter().find(|header| {
            number(header, 0, 4).and_then(|at| text(names, at)) == Some(name.as_bytes())
        })?)
    };

    // `.nv.info` is a list of records: a format, an attribute, and for format 4 a length and a value.
    const REGISTER_COUNT: u8 = 0x2f;
    let mut registers = HashMap::new();
    let mut info = section(".nv.info").unwrap_or_default();
    while let [format, attribute, ..] = *info {
        if (format, attribute) == (4, REGISTER_COUNT) {
            let name = text(
                section(".strtab")?,
                number(section(".symtab")?, number(info, 4, 4)? * 24, 4)?,
            )?;
            registers
                .insert(String::from_utf8_lossy(name).into_owned(), number(info, 8, 4)? as u32);
        }
        info = info.get(4 + if format == 4 { number(info, 2, 2)? } else { 0 }..)?;
    }

    // From ABI version 8, the architecture is the second byte of the flags, and before it the first.
    let sm = number(file, 0x30 + usize::from(*file.get(8)? >= 8), 1)? as u32;
    let ptx = section(".nv_debug_ptx_txt")
        .map(|lines| String::from_utf8_lossy(lines).replace('\0', "\n"));
    Some(Cubin { sm, ptx, registers })
}
