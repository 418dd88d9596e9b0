//! Connecting two ends on the simulated device.

use immring_core::Role;
use immring_sim::{Options, open};

use super::greeting::Greeting;
use crate::channel::{Events, Peer};
use crate::device::{AnyCq, AnyQp, Domain, Loopback};
use crate::{Channel, Config, Result};

pub(crate) fn simulated_pair(
    mut device: Options,
    configs: [&Config; 2],
) -> Result<(Channel, Channel)> {
    let params = [configs[0].params()?, configs[1].params()?];
    device.stepped = false;
    device.send_depth = params[0].send_depth.max(params[1].send_depth);
    device.recv_depth = params[0].receives.max(params[1].receives);
    let (events_a, events_b) = (Events::new()?, Events::new()?);
    let [a, b] = Loopback::pair(device, [events_a.bell.clone(), events_b.bell.clone()])?;

    let greet = |end: &Loopback, params, role| {
        let (qp, cq) = open(end.clone(), end.side);
        // SAFETY: the queues are new, and by default the fabric holds every completion. With
        // less room it fails the queue pair, and overwrites nothing.
        unsafe {
            Greeting::new(AnyQp::Sim(qp), AnyCq::Sim(cq), &Domain::Sim(end.clone()), params, role)
        }
    };
    let mut connector = greet(&a, &params[0], Role::Connector)?;
    let mut acceptor = greet(&b, &params[1], Role::Acceptor)?;
    // Both are polled each time round. The device delivers at each doorbell, so two rounds do.
    while !(connector.setup().poll()? & acceptor.setup().poll()?) {}

    let assemble = |greeting: Greeting, end: Loopback, events, config| {
        Channel::assemble(
            greeting.finish(),
            Peer::Sim(end.clone()),
            events,
            Domain::Sim(end),
            "sim",
            config,
        )
    };
    Ok((
        assemble(connector, a, events_a, configs[0])?,
        assemble(acceptor, b, events_b, configs[1])?,
    ))
}
