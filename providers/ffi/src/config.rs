//! Settings. They go by name, so that a new one changes nothing in the header.

use std::error::Error;
use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::time::Duration;

use immring::{Bootstrap, Mtu, Notify, Provider, Wait};

use crate::arguments::{create, free, required, text};
use crate::memory::Domain;
use crate::status::Status::{self, ImmringHostInvalidConfig};

/// The settings of channels that are yet to be made. A call that only reads one takes null for the
/// defaults.
#[derive(Debug, Default)]
pub struct Config(immring::Config);

impl Config {
    pub(crate) fn or_default(config: Option<&Self>) -> immring::Config {
        config.map(|config| config.0.clone()).unwrap_or_default()
    }
}

/// Makes a configuration with the defaults.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_config_new(config: Option<&mut MaybeUninit<*mut Config>>) -> Status {
    create(config, "config", || Ok(Config::default()))
}

/// Changes one setting. Names and values are those of `immring pipe`'s flags, such as "transport" and
/// "tcp", or "ring-size" and "64KiB". Values that are out of range, or do not fit together, are
/// refused when the configuration is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_config_set(
    config: Option<&mut Config>,
    name: *const c_char,
    value: *const c_char,
) -> Status {
    Status::of(|| {
        let config = required(config, "config")?;
        // SAFETY: the crate's contract.
        let (name, value) = unsafe { (text(name, "name")?, text(value, "value")?) };
        config.0 = set(config.0.clone(), name, value).map_err(|reason| {
            ImmringHostInvalidConfig
                .because(format_args!("cannot set {name} to {value:?}: {reason}"))
        })?;
        Ok(())
    })
}

/// Puts the channels in `domain`, so that they share its regions. A peer that guesses keys can then
/// reach another's ring and grants. By default each channel has a domain of its own.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_config_set_domain(
    config: Option<&mut Config>,
    domain: Option<&Domain>,
) -> Status {
    Status::of(|| {
        let config = required(config, "config")?;
        config.0 = config.0.clone().domain(&required(domain, "domain")?.0);
        Ok(())
    })
}

/// Frees a configuration. What was made with it goes on.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_config_free(config: Option<Box<Config>>) -> Status {
    free(config, "config")
}

type Parsed<T> = Result<T, Box<dyn Error>>;

const MODES: &[(&str, Notify)] =
    &[("auto", Notify::Auto), ("imm", Notify::Imm), ("send", Notify::Send), ("poll", Notify::Poll)];
const WAITS: &[(&str, Wait)] = &[("sleep", Wait::Sleep), ("spin", Wait::Spin)];
const PROVIDERS: &[(&str, Provider)] = &[("auto", Provider::AUTO), ("verbs", Provider::VERBS)];
const BOOTSTRAPS: &[(&str, Bootstrap)] = &[("cm", Bootstrap::Cm), ("tcp", Bootstrap::Tcp)];

fn set(config: immring::Config, name: &str, value: &str) -> Parsed<immring::Config> {
    Ok(match name {
        "transport" => config.transport(value.parse()?),
        "allow-other-users" => config.allow_other_users(value.parse()?),
        "notify" => config.notify(one_of(MODES, value)?),
        "ring-size" => config.ring_size(bytes(value)?),
        "max-message" => config.max_message(bytes(value)?),
        "wait" => config.wait(one_of(WAITS, value)?),
        "spin" => config.spin_before_sleep(seconds(value)?),
        "receives" => config.receives(value.parse()?),
        "send-depth" => config.send_depth(value.parse()?),
        "signal-interval" => config.signal_interval(value.parse()?),
        "max-inline" => config.max_inline(value.parse()?),
        "max-handshakes" => config.max_handshakes(value.parse()?),
        "transfer-window" => config.transfer_window(bytes(value)?),
        "device" => config.device(value),
        "provider" => config.provider(one_of(PROVIDERS, value)?),
        "bootstrap" => config.bootstrap(one_of(BOOTSTRAPS, value)?),
        "ib-port" => config.port(value.parse()?),
        "gid-index" => config.gid_index(value.parse()?),
        "mtu" => config.mtu(Mtu::new(value.parse()?).ok_or("choose 256, 512, 1024, 2048 or 4096")?),
        "traffic-class" => config.traffic_class(number(value)?.try_into()?),
        "service-level" => config.service_level(number(value)?.try_into()?),
        "pkey" => config.pkey(number(value)?.try_into()?),
        "connect-timeout" => config.connect_timeout(seconds(value)?),
        "peer-timeout" => config.peer_timeout(Some(seconds(value)?).filter(|it| !it.is_zero())),
        "retransmit-timeout" => config.retransmit_timeout(seconds(value)?),
        _ => return Err("there is no such setting".into()),
    })
}

fn one_of<T: Copy>(choices: &[(&str, T)], value: &str) -> Parsed<T> {
    let chosen = choices.iter().find(|choice| choice.0 == value).map(|choice| choice.1);
    let names = || choices.iter().map(|choice| choice.0).collect::<Vec<_>>().join(" or ");
    chosen.ok_or_else(|| format!("choose {}", names()).into())
}

/// Every suffix is binary: 64K, 64KB and 64KiB are the same.
fn bytes(value: &str) -> Parsed<usize> {
    Ok(parse_size::Config::new().with_binary().parse_size(value)?.try_into()?)
}

/// In decimal, or after `0x` in hexadecimal.
fn number(value: &str) -> Parsed<u64> {
    let value = value.to_ascii_lowercase();
    Ok(value
        .strip_prefix("0x")
        .map_or_else(|| value.parse(), |hex| u64::from_str_radix(hex, 16))?)
}

fn seconds(value: &str) -> Parsed<Duration> {
    Ok(Duration::try_from_secs_f64(value.parse()?)?)
}
