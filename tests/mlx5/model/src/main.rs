//! Runs a command on the mlx5 model.

use std::error::Error;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use immring_mlx5_model::{Options, Port};

const USAGE: &str = "\
usage: cargo xtask mlx5-model [OPTIONS] -- COMMAND...

Runs COMMAND with a model of an mlx5 NIC as device mlx5_0.

  --port ib|roce    the kind of port [default: ib]
  --stepped         run only when the program calls mlx5_model_step, and check doorbells
  --overtake-reads  let later requests pass a READ unless they are fenced
  --data-in-order   place data in ascending order, and report that
  --no-blueflame    report no BlueFlame buffers
  --uar-pages N     give the device N UAR pages, for all processes [default: 256]
  --relaxed-only    have only keys with relaxed ordering, and report that
  --adaptive-routing
                    place WRITEs out of order under any key, and report that
  --check-empty-reads
                    refuse an empty READ whose key has no right to read
  --pedantic        fail the run even on mistakes for which verbs defines an error";

fn main() -> ExitCode {
    run(std::env::args_os().skip(1)).unwrap_or_else(|error| {
        eprintln!("mlx5-model: {error}");
        ExitCode::FAILURE
    })
}

fn run(mut args: impl Iterator<Item = OsString>) -> Result<ExitCode, Box<dyn Error>> {
    let mut options = Options::new();
    let program = loop {
        let arg = args.next().ok_or(format!("no command\n{USAGE}"))?;
        options = match &*arg.to_string_lossy() {
            "--" => break args.next().ok_or(format!("no command\n{USAGE}"))?,
            "--port" => options.port(port(&args.next().unwrap_or_default().to_string_lossy())?),
            "--uar-pages" => {
                let pages = args.next().and_then(|pages| pages.to_str()?.parse().ok());
                options.uar_pages(pages.ok_or("--uar-pages takes a number")?)
            }
            "--stepped" => options.stepped(),
            "--overtake-reads" => options.overtake_reads(),
            "--data-in-order" => options.data_in_order(),
            "--adaptive-routing" => options.adaptive_routing(),
            "--relaxed-only" => options.relaxed_only(),
            "--check-empty-reads" => options.check_empty_reads(),
            "--no-blueflame" => options.no_blueflame(),
            "--pedantic" => options.pedantic(),
            "-h" | "--help" => {
                println!("{USAGE}");
                return Ok(ExitCode::SUCCESS);
            }
            other => match other.strip_prefix("--port=") {
                Some(name) => options.port(port(name)?),
                None => return Err(format!("unknown option `{other}`\n{USAGE}").into()),
            },
        };
    };

    let fabric = options.start()?;
    let status = (fabric.command(&program).args(args).status())
        .map_err(|error| format!("cannot run {}: {error}", program.display()))?;
    fabric.finish()?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}

fn port(name: &str) -> Result<Port, String> {
    match name {
        "ib" => Ok(Port::InfiniBand),
        "roce" => Ok(Port::Roce),
        _ => Err(format!("--port takes ib or roce, not `{name}`")),
    }
}
