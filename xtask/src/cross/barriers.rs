//! Follows every path through the machine code of one doorbell and one poll, and checks the order
//! of the barriers and of the accesses that the device shares.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use super::image::{Image, Instruction, Place, Program};
use super::toolchain::Toolchain;
use super::{AARCH64, RISCV, libraries};

/// The expected instructions are Linux's and UCX's on aarch64, and rdma-core's on riscv64.
struct Cpu {
    arch: &'static str,
    target: &'static str,
    write_barrier: &'static str,
    read_barrier: &'static str,
    flush: &'static str,
    /// What copies a block for BlueFlame.
    block: Event,
    /// These start out pointing to the provider's own state, its result or the stack.
    own_registers: [&'static str; 3],
}

const CPUS: [Cpu; 2] = [
    Cpu {
        arch: "aarch64",
        target: AARCH64,
        write_barrier: "dmb oshst",
        read_barrier: "dmb oshld",
        flush: "dmb oshst",
        block: Event::Store512,
        own_registers: ["x0", "x8", "sp"],
    },
    Cpu {
        arch: "riscv64",
        target: RISCV,
        write_barrier: "fence ow,ow",
        read_barrier: "fence ir,ir",
        flush: "fence ow,ow",
        block: Event::Store64,
        own_registers: ["a0", "a1", "sp"],
    },
];

/// Where a completion has its owner bit.
const OWNER_OFFSET: &str = "63";

/// A step that matters. Loads and stores are those outside the provider's own state.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Barrier(String),
    Branch,
    LoadOwner,
    Load,
    Store32,
    Store64,
    Store512,
    OtherStore,
}

pub(super) fn run(toolchain: &Toolchain) -> Result<usize> {
    for cpu in &CPUS {
        let library = libraries::bare_metal(toolchain, cpu.target, "")?;
        let image = Image::link(toolchain, &library, &["provider_ring", "provider_poll"])?;
        let program = image.disassemble(cpu.arch)?;
        check_ring(cpu, &program).and_then(|()| check_poll(cpu, &program)).context(cpu.arch)?;
        let Cpu { arch, write_barrier, read_barrier, flush, .. } = cpu;
        println!("{arch}: `{write_barrier}`, record, `{flush}`, doorbell, `{flush}`");
        println!("{arch}: owner byte, branch, `{read_barrier}`, the rest of the completion");
    }
    Ok(2 * CPUS.len())
}

fn check_ring(cpu: &Cpu, program: &Program) -> Result<()> {
    let [write, flush] = [cpu.write_barrier, cpu.flush].map(|it| Event::Barrier(it.into()));
    let by = |store| [write.clone(), Event::Store32, flush.clone(), store, flush.clone()];
    let mut rings = false;
    for mut path in paths(cpu, program, "provider_ring", None)? {
        path.retain(|event| !matches!(event, Event::Branch | Event::Load | Event::LoadOwner));
        // BlueFlame is a run of stores.
        path.dedup_by(|a, b| *a == cpu.block && a == b);
        let is_right = path == by(Event::Store64) || path == by(cpu.block.clone());
        ensure!(path.is_empty() || is_right, "a doorbell is rung as {path:?}");
        rings |= !path.is_empty();
    }
    ensure!(rings, "no path rings the doorbell");
    Ok(())
}

fn check_poll(cpu: &Cpu, program: &Program) -> Result<()> {
    let barrier = Event::Barrier(cpu.read_barrier.into());
    let mut takes = false;
    for mut path in paths(cpu, program, "provider_poll", Some(&barrier))? {
        path.dedup_by(|a, b| *a == Event::Branch && a == b);
        match path.strip_prefix(&[Event::LoadOwner, Event::Branch]) {
            Some([]) => {}
            Some([last]) if *last == barrier => takes = true,
            _ => bail!("a completion is read as {path:?}"),
        }
    }
    ensure!(takes, "no path has the read barrier");
    Ok(())
}

/// One path, as far as it has been followed.
#[derive(Clone)]
struct Walk {
    at: Place,
    returns: Vec<Place>,
    own: BTreeSet<String>,
    taken: Vec<Place>,
    events: Vec<Event>,
}

/// The events on each path from `function` until it returns or meets `end`. A path takes each
/// branch at most once.
fn paths(
    cpu: &Cpu,
    program: &Program,
    function: &str,
    end: Option<&Event>,
) -> Result<BTreeSet<Vec<Event>>> {
    let (at, own) = (program.entry(function)?, cpu.own_registers.map(String::from).into());
    let mut walks = vec![Walk { at, own, returns: vec![], taken: vec![], events: vec![] }];
    let mut finished = BTreeSet::new();
    while let Some(mut walk) = walks.pop() {
        let here @ (function, index) = walk.at;
        let code = &program.functions[function].code;
        let instruction = code.get(index).context("a path runs off its function")?;
        walk.at = (function, index + 1);
        let destination = || {
            program
                .destination(instruction)
                .with_context(|| format!("{:x} is an indirect jump", instruction.address))
        };
        let mnemonic = instruction.mnemonic.as_str();
        let conditional = ["b.", "beq", "bne", "blt", "bge", "bgt", "ble", "cb", "tbz", "tbnz"];
        if conditional.iter().any(|prefix| mnemonic.starts_with(prefix)) {
            walk.events.push(Event::Branch);
            if !walk.taken.contains(&here) {
                let taken = [&walk.taken[..], &[here]].concat();
                walks.push(Walk { at: destination()?, taken, ..walk.clone() });
            }
        } else if instruction.is(&["j", "jr", "b", "br"]) {
            // A loop that was entered before has been followed to its exit already.
            if walk.taken.iter().filter(|&&place| place == here).count() == 2 {
                continue;
            }
            walk.taken.push(here);
            walk.at = destination()?;
        } else if instruction.is(&["jal", "jalr", "bl", "blr"]) {
            walk.returns.push(walk.at);
            walk.at = destination()?;
        } else if mnemonic == "ret" {
            let Some(caller) = walk.returns.pop() else {
                finished.insert(walk.events);
                continue;
            };
            walk.at = caller;
        } else {
            walk.execute(instruction);
        }
        if end.is_some() && walk.events.last() == end {
            finished.insert(walk.events);
        } else {
            walks.push(walk);
        }
    }
    Ok(finished)
}

impl Walk {
    fn execute(&mut self, instruction: &Instruction) {
        let Instruction { mnemonic, operands, .. } = instruction;
        if instruction.is(&["fence", "dmb", "dsb"]) {
            return self.events.push(Event::Barrier(format!("{mnemonic} {}", operands.join(","))));
        }
        // RISC-V writes `value, offset(base)`, and Arm `value, [base, #offset]`.
        let is_arm =
            mnemonic.len() > 2 && (mnemonic.starts_with("st") || mnemonic.starts_with("ld"));
        let values = if instruction.is(&["ldp", "stp"]) { 2 } else { 1 };
        let (base, offset) = if is_arm { (values, values + 1) } else { (2, 1) };
        let is_shared = !self.own.contains(instruction.operand(base));
        if mnemonic.starts_with("st") || instruction.is(&["sb", "sh", "sw", "sd"]) {
            let is_whole = instruction.is(&["str", "stur"]);
            let width = match instruction.operand(0).chars().next() {
                _ if mnemonic == "st1" && instruction.operand(0) == "{v0.2d-v3.2d}" => {
                    Event::Store512
                }
                _ if mnemonic == "sw" => Event::Store32,
                _ if mnemonic == "sd" => Event::Store64,
                Some('w') if is_whole => Event::Store32,
                Some('x') if is_whole => Event::Store64,
                _ => Event::OtherStore,
            };
            return self.events.extend(is_shared.then_some(width));
        }
        let is_load =
            mnemonic.starts_with("ld") || instruction.is(&["lb", "lbu", "lh", "lhu", "lw", "lwu"]);
        if is_load && is_shared {
            let is_owner = instruction.is(&["ldrb", "ldrsb", "lb", "lbu"])
                && instruction.operand(offset).trim_start_matches('#') == OWNER_OFFSET;
            self.events.push(if is_owner { Event::LoadOwner } else { Event::Load });
        }
        if !instruction.is(&["cmp", "ccmp", "cmn", "tst"]) {
            let is_copy =
                instruction.is(&["mv", "mov"]) && self.own.contains(instruction.operand(1));
            for written in operands.iter().take(values).filter(|&register| register != "sp") {
                self.own.remove(&written.replacen('w', "x", 1));
                self.own.extend(is_copy.then(|| written.clone()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RING: [&str; 9] = [
        "beqz\ta3,8 <provider_ring+0x8>",
        "ld\ta4,40(a0)",
        "fence\tow,ow",
        "sw\ta3,4(a4)",
        "fence\tow,ow",
        "sw\ta3,56(a0)",
        "sd\ta3,0(a4)",
        "fence\tow,ow",
        "ret",
    ];
    const POLL: [&str; 6] = [
        "ldr\tx9, [x0]",
        "ldrb\tw10, [x9, #63]",
        "tbz\tw10, #0, 5 <provider_poll+0x5>",
        "dmb\toshld",
        "ldr\tw11, [x9, #56]",
        "ret",
    ];

    fn program(name: &str, code: &[&str]) -> Program {
        let lines = code.iter().enumerate().map(|(at, text)| format!("{at:x}:\t{text}\n"));
        Program::parse(&format!("0 <{name}>:\n{}", lines.collect::<String>()))
    }

    #[test]
    fn a_missing_arm_barrier_at_the_doorbell_is_noticed() {
        let check = |code: &[&str]| check_ring(&CPUS[1], &program("provider_ring", code));
        check(&RING).unwrap();
        for barrier in [2, 4, 7] {
            let mut code = RING;
            code[barrier] = "fence\tw,w";
            assert!(check(&code).is_err());
        }
    }

    #[test]
    fn a_missing_arm_barrier_after_the_ownership_check_is_noticed() {
        let check = |code: &[&str]| check_poll(&CPUS[0], &program("provider_poll", code));
        check(&POLL).unwrap();
        for other in [2, 4] {
            let mut code = POLL;
            code.swap(3, other);
            assert!(check(&code).is_err());
        }
    }
}
