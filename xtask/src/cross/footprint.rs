//! The code, stack and fixed state of an mlx5 channel on RISC-V.

use anyhow::{Context, Result, bail, ensure};

use super::RISCV;
use super::image::{Function, Image, Program};
use super::libraries::{self, ADDITIONS, ATTACH, Addition, DATA_PATH};
use super::toolchain::Toolchain;

const ARCH: &str = "riscv64";
const MAX_CODE: u64 = 12 << 10;
const MAX_STACK: u64 = 512;
const MAX_STATE: u64 = 512;

/// What a channel takes, in bytes.
struct Footprint {
    code: u64,
    chain: Chain,
    state: u64,
    attach_code: u64,
    attach_chain: Chain,
}

fn measure(toolchain: &Toolchain, addition: Option<&Addition>) -> Result<Footprint> {
    let library = libraries::bare_metal(toolchain, RISCV, addition.map_or("", |it| it.feature))?;
    let link = |roots: &[&str]| -> Result<_> {
        let image = Image::link(toolchain, &library, roots)?;
        let program = image.disassemble(ARCH)?;
        let chains = roots.iter().map(|root| deepest(&program, program.entry(root)?.0, &[]));
        let chain = chains.collect::<Result<Vec<_>>>()?.into_iter().max_by_key(depth);
        Ok((loaded_bytes(&image)?, chain.unwrap_or_default()))
    };
    let [calls, setup, state] = addition.map_or([&[][..]; 3], |it| [it.calls, it.setup, it.state]);
    let (code, chain) = link(&[DATA_PATH, calls].concat())?;
    let (attach_code, attach_chain) = link(&[ATTACH, setup].concat())?;
    let state = Image::link(toolchain, &library, &[&["CHANNEL_STATE"], state].concat())?;
    Ok(Footprint { code, chain, state: loaded_bytes(&state)?, attach_code, attach_chain })
}

pub(super) fn run(toolchain: &Toolchain) -> Result<usize> {
    let Footprint { code, chain, state, attach_code, attach_chain } = measure(toolchain, None)?;
    let stack = depth(&chain);

    println!("{:<40}{:>7}{:>7}", format!("bytes on {RISCV}"), "used", "limit");
    let limited = [
        ("send, receive, poll and close: code", code, MAX_CODE),
        ("send, receive, poll and close: stack", stack, MAX_STACK),
        ("fixed state", state, MAX_STATE),
    ];
    for (what, used, limit) in limited {
        println!("{what:<40}{used:>7}{limit:>7}");
    }
    println!("{:<40}{attach_code:>7}", "attach: code");
    println!("{:<40}{:>7}", "attach: stack", depth(&attach_chain));
    let frames: Vec<_> = chain.iter().map(|(name, bytes)| format!("{name} {bytes}")).collect();
    println!("deepest calls: {}", frames.join(" > "));

    println!(
        "\n{:<28}{:>7}{:>7}{:>7}{:>13}",
        "more with", "code", "stack", "state", "attach: code"
    );
    for addition in &ADDITIONS {
        let with = measure(toolchain, Some(addition)).context(addition.name)?;
        let pairs = [
            (with.code, code),
            (depth(&with.chain), stack),
            (with.state, state),
            (with.attach_code, attach_code),
        ];
        let [code, stack, state, attach] = pairs.map(|(with, plain)| with as i64 - plain as i64);
        println!("{:<28}{code:>+7}{stack:>+7}{state:>+7}{attach:>+13}", addition.name);
    }
    for (what, used, limit) in limited {
        ensure!((1..=limit).contains(&used), "{what} takes {used} bytes, and the limit is {limit}");
    }
    Ok(limited.len())
}

/// Instructions, constants and variables. Nothing unwinds, so firmware discards `.eh_frame`.
fn loaded_bytes(image: &Image) -> Result<u64> {
    let headers = image.dump(ARCH, &["--section-headers", "--wide"])?;
    let loaded =
        headers.lines().filter(|line| line.contains("ALLOC") && !line.contains("eh_frame"));
    loaded
        .map(|line| Ok(u64::from_str_radix(line.split_whitespace().nth(2).unwrap_or(line), 16)?))
        .sum()
}

/// Functions that call each other in turn, with the size of each one's frame.
type Chain = Vec<(String, u64)>;

fn depth(chain: &Chain) -> u64 {
    chain.iter().map(|(_, frame)| frame).sum()
}

/// The worst case among all chains of calls from a function, whether or not it can happen. A tail
/// call counts as a call. Whatever would make that no upper bound is an error.
fn deepest(program: &Program, index: usize, callers: &[usize]) -> Result<Chain> {
    let function = &program.functions[index];
    let name = function.name.rsplit("::").next().unwrap_or_default();
    ensure!(!callers.contains(&index), "{name} is recursive");
    let has_jump_table =
        function.code.iter().flat_map(|it| &it.reference).any(|(_, to)| to.starts_with(".LJTI"));
    let mut callees = Vec::new();
    for jump in function.code.iter().filter(|it| it.mnemonic.starts_with(['j', 'b'])) {
        match program.destination(jump) {
            Some((callee, _)) if callee != index || jump.is(&["jal", "jalr"]) => {
                callees.push(callee)
            }
            Some(_) => {}
            None if jump.is(&["jr"]) && has_jump_table => {}
            None => bail!("{name} jumps to an unknown place, at {:x}", jump.address),
        }
    }
    callees.sort_unstable();
    callees.dedup();
    let callers = [callers, &[index]].concat();
    let below = callees.into_iter().map(|callee| deepest(program, callee, &callers));
    let below = below.collect::<Result<Vec<_>>>()?.into_iter().max_by_key(depth);
    Ok([vec![(name.to_owned(), frame(function)?)], below.unwrap_or_default()].concat())
}

/// All that the function ever takes off the stack pointer.
fn frame(function: &Function) -> Result<u64> {
    let changes = function.code.iter().filter(|it| it.operand(0) == "sp").map(|change| {
        let is_step = change.is(&["add", "addi"]) && change.operand(1) == "sp";
        let step = change.operand(2).parse::<i64>().ok().filter(|_| is_step);
        let step = step.with_context(|| format!("{}'s frame has no fixed size", function.name))?;
        Ok(step.min(0).unsigned_abs())
    });
    changes.sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LISTING: &str = "\
        0010 <a::root>:\n 10:\tadd\tsp,sp,-32\n 12:\tjal\t20 <small>\n\
        0014 <.Lpcrel_hi0>:\n 14:\tjalr\t28(ra) # 30 <large>\n 18:\tadd\tsp,sp,32\n\
        0020 <small>:\n 20:\taddi\tsp,sp,-16\n 22:\tbeqz\ta0,20 <small>\n 24:\tret\n\
        0030 <large>:\n 30:\tadd\tsp,sp,-48\n 32:\tjr\t-18(t1) # 20 <small>\n";

    fn measure(listing: &str) -> Result<u64> {
        deepest(&Program::parse(listing), 0, &[]).map(|chain| depth(&chain))
    }

    #[test]
    fn the_stack_is_that_of_the_deepest_chain() {
        assert_eq!(measure(LISTING).unwrap(), 32 + 48 + 16);
    }

    #[test]
    fn what_has_no_bound_is_refused() {
        for (instruction, reason) in [
            ("jal\t10 <a::root>", "recursive"),
            ("jalr\ta5", "unknown place"),
            ("jr\ta5", "unknown place"),
            ("sub\tsp,sp,a0", "no fixed size"),
        ] {
            let error = measure(&LISTING.replace("ret", instruction)).unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
        }
    }
}
