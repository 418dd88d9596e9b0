//! Has the C compiler confirm that today's header declares all that the release's did.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use immring_guest::tool;

use super::release::Release;
use crate::cargo;

const HEADER: &str = "providers/c/include/immring.h";

pub(super) fn check(release: &Release) -> Result<()> {
    let [released, today] =
        [&release.source, cargo::root()].map(|root| fs::read_to_string(root.join(HEADER)));
    compare(&released?, &today?)
}

fn compare(released: &str, today: &str) -> Result<()> {
    let program = tempfile::Builder::new().suffix(".c").tempfile()?;
    fs::write(&program, format!("{today}\n{}", assertions(released)?))?;
    let mut gcc = Command::new("gcc");
    gcc.args(["-std=c11", "-fsyntax-only", "-Werror", "-fno-diagnostics-show-caret"]);
    tool::read(gcc.arg(program.path())).map(drop)
}

/// C that compiles only after declarations that mean what those of `header` do. It reads what
/// cbindgen writes, and refuses a line that it does not know.
fn assertions(header: &str) -> Result<String> {
    let (mut output, mut declaration) = (String::new(), String::new());
    for line in header.lines().skip_while(|line| !line.starts_with("#include")) {
        let code = line.split("//").next().unwrap_or_default().trim();
        if let Some((name, value)) = code.strip_prefix("#define ").and_then(|it| it.split_once(' '))
        {
            output += &assertion(&format!("{name} == {value}"), name);
        } else if !code.starts_with(['#', '/']) && !["extern \"C\" {", "}"].contains(&code) {
            declaration += &format!("{code} ");
            if code.ends_with(';') && (code.starts_with('}') || !declaration.contains('{')) {
                let restated = restate(declaration.trim());
                output += &restated.with_context(|| format!("cannot read `{declaration}`"))?;
                declaration.clear();
            }
        }
    }
    Ok(output)
}

fn restate(declaration: &str) -> Option<String> {
    let Some((head, rest)) = declaration.split_once(" {") else {
        // Using the name shows that it is declared, and declaring it again that its type holds.
        let name = declared_name(declaration)?;
        return Some(assertion(&format!("sizeof &{name}"), name) + declaration + "\n");
    };
    let (body, _) = rest.rsplit_once('}')?;
    let (kind, name) = head.strip_prefix("typedef ")?.split_once(' ')?;
    let mut output = same_type(name, &format!("{kind} {name}"), name);
    if kind == "enum" {
        output += &assertion(&format!("sizeof({name}) == sizeof(int)"), name);
        for constant in body.split(',').filter(|constant| !constant.trim().is_empty()) {
            let (constant, value) = constant.split_once('=')?;
            output += &assertion(&format!("{constant} == {value}"), constant.trim());
        }
        return Some(output);
    }
    let old = format!("{kind} released_{name}");
    output += &format!("{old} {{{body}}};\n");
    let members: Vec<_> = body.split_inclusive(';').filter_map(declared_name).collect();
    for member in &members {
        let what = format!("{name}.{member}");
        output +=
            &assertion(&format!("offsetof({name}, {member}) == offsetof({old}, {member})"), &what);
        let [today, released] =
            [name, &old].map(|it| format!("__typeof__(&(({it} *)0)->{member})"));
        output += &same_type(&today, &released, &what);
    }
    output += &assertion(&format!("_Alignof({name}) == _Alignof({old})"), name);
    // Even one that states its size: a program that lists all its members would get a warning.
    output += &assertion(&format!("sizeof({name}) == sizeof({old})"), name);
    Some(output)
}

/// The name of a function, or of a member that may be an array or a pointer to a function.
fn declared_name(declaration: &str) -> Option<&str> {
    let declarator = declaration.split_once("(*").map_or(declaration, |(_, pointer)| pointer);
    let (before, _) = declarator.split_once(['(', ')', '[', ';'])?;
    before.rsplit([' ', '*']).next()
}

fn same_type(one: &str, other: &str, what: &str) -> String {
    assertion(&format!("__builtin_types_compatible_p({one}, {other})"), what)
}

fn assertion(condition: &str, what: &str) -> String {
    format!("_Static_assert({condition}, \"{what} has changed\");\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(from: &str, to: &str) -> Result<()> {
        let header = fs::read_to_string(cargo::root().join(HEADER)).unwrap();
        assert!(header.contains(from), "the header has no `{from}`");
        compare(&header, &header.replacen(from, to, 1))
    }

    #[test]
    fn additions_and_new_argument_names_pass() {
        after("} immring_status;", "IMMRING_NEW = -99, } immring_status;").unwrap();
        after("} immring_platform;", "} immring_platform; int added(void);").unwrap();
        after("(int status)", "(int code)").unwrap();
    }

    #[test]
    fn a_change_of_meaning_fails_and_is_named() {
        for (from, to, named) in [
            ("IMMRING_END = 2", "IMMRING_END = 3", "IMMRING_END"),
            ("IMMRING_BARRIER_FLUSH = 3,", "", "IMMRING_BARRIER_FLUSH"),
            ("} immring_channel;", "int more; } immring_channel;", "immring_channel has"),
            ("} immring_platform;", "void *more; } immring_platform;", "immring_platform has"),
            ("  void *context;", "int more; void *context;", "immring_platform.context"),
            ("uint64_t word)", "uint32_t word)", "immring_platform.doorbell"),
            ("uint64_t *count)", "uint32_t *count)", "immring_signs_of_life"),
            ("const char *immring_explain(int status);", "", "immring_explain"),
        ] {
            let error = after(from, to).expect_err(from).to_string();
            assert!(error.contains(named), "{from}: {error}");
        }
    }
}
