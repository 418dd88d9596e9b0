//! Links chosen functions of a static library, and reads the result with objdump.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use immring_guest::tool;

use super::toolchain::Toolchain;

/// A program of some functions, all that they can reach, and nothing else.
pub(super) struct Image(PathBuf);

impl Image {
    pub(super) fn link(toolchain: &Toolchain, library: &Path, roots: &[&str]) -> Result<Self> {
        let path = library.with_file_name(format!("{}.elf", roots[0]));
        let mut linker = Command::new(&toolchain.linker);
        linker.args(["-flavor", "gnu", "--gc-sections", "--entry", roots[0]]);
        // Unlike `--undefined`, this fails if a root does not exist.
        linker.args(roots.iter().map(|root| format!("--defsym=.L{root}={root}")));
        tool::read(linker.arg(library).arg("-o").arg(&path))?;
        Ok(Self(path))
    }

    /// Runs the objdump for `arch`.
    pub(super) fn dump(&self, arch: &str, options: &[&str]) -> Result<String> {
        tool::read(Command::new(format!("{arch}-linux-gnu-objdump")).args(options).arg(&self.0))
    }

    pub(super) fn disassemble(&self, arch: &str) -> Result<Program> {
        Ok(Program::parse(
            &self.dump(arch, &["--disassemble", "--demangle", "--no-show-raw-insn"])?,
        ))
    }
}

pub(super) struct Program {
    pub(super) functions: Vec<Function>,
}

pub(super) struct Function {
    pub(super) name: String,
    pub(super) code: Vec<Instruction>,
}

pub(super) struct Instruction {
    pub(super) address: u64,
    pub(super) mnemonic: String,
    /// Split at commas and brackets: `8(sp)` and `[sp, #8]` are two each.
    pub(super) operands: Vec<String>,
    /// The address that objdump worked out for it, and that address's symbol.
    pub(super) reference: Option<(u64, String)>,
}

/// A function and an instruction, by index.
pub(super) type Place = (usize, usize);

impl Program {
    pub(super) fn parse(listing: &str) -> Self {
        let mut functions: Vec<Function> = Vec::new();
        for line in listing.lines() {
            if let Some((_, name)) = line.strip_suffix(">:").and_then(|it| it.split_once(" <")) {
                if !name.starts_with(".L") {
                    functions.push(Function { name: name.into(), code: Vec::new() });
                }
            } else if let Some(function) = functions.last_mut() {
                function.code.extend(Instruction::parse(line));
            }
        }
        Self { functions }
    }

    pub(super) fn entry(&self, name: &str) -> Result<Place> {
        let index = self.functions.iter().position(|function| function.name == name);
        Ok((index.with_context(|| format!("there is no function {name}"))?, 0))
    }

    /// Where a branch or a call goes, if that is known.
    pub(super) fn destination(&self, jump: &Instruction) -> Option<Place> {
        let (address, _) = jump.reference.as_ref()?;
        self.functions.iter().enumerate().find_map(|(index, function)| {
            Some((index, function.code.binary_search_by_key(address, |it| it.address).ok()?))
        })
    }
}

impl Instruction {
    fn parse(line: &str) -> Option<Self> {
        let hex = |text: &str| u64::from_str_radix(text.trim(), 16).ok();
        let (address, text) = line.split_once(":\t")?;
        let mut parts = text.split("//").next()?.splitn(2, " <");
        let (text, symbol) = (parts.next()?, parts.next());
        let mut words =
            text.split([' ', '\t', ',', '(', ')', '[', ']']).filter(|it| !it.is_empty());
        let mnemonic = words.next()?.to_owned();
        let operands: Vec<_> = words.map(str::to_owned).collect();
        let reference = symbol.and_then(|symbol| Some((hex(operands.last()?)?, symbol.to_owned())));
        Some(Self { address: hex(address)?, mnemonic, operands, reference })
    }

    pub(super) fn operand(&self, index: usize) -> &str {
        self.operands.get(index).map_or("", String::as_str)
    }

    pub(super) fn is(&self, mnemonics: &[&str]) -> bool {
        mnemonics.contains(&self.mnemonic.as_str())
    }
}
