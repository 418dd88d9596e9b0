//! The traffic class, service level and partition. Each one is applied, or else refused.

use std::iter;

use rdma_core_sys::{ibv_ah_attr, ibv_qp_attr};

use crate::{Context, Device, DriverKind, LinkLayer, Options, Result, Transport};

/// The bit of a partition key that makes a port a full member. The others name the partition.
const FULL_MEMBER: u16 = 0x8000;

/// Ethernet has this many priorities, and a NIC drops the fourth bit of a service level.
const PRIORITIES: u8 = 8;

pub(super) fn names_a_partition(key: u16) -> bool {
    key & !FULL_MEMBER != 0
}

fn same_partition(a: u16, b: u16) -> bool {
    !names_a_partition(a ^ b)
}

/// Whether ports with these keys take each other's packets.
pub(super) fn keys_match(a: u16, b: u16) -> bool {
    same_partition(a, b) && (a | b) & FULL_MEMBER != 0
}

/// Refuses what no connection on this device could have.
pub(super) fn check_device(device: &Device, options: &Options) -> Result<()> {
    let wants_infiniband = options.service_level.is_some() || options.pkey.is_some();
    if device.transport == Transport::Iwarp && wants_infiniband {
        Err(device.unsupported("iWARP has no service level or partition key: leave them out"))
    } else if device.kind == DriverKind::Siw && options.traffic_class.is_some() {
        Err(device.unsupported("siw sets no traffic class: mark its TCP packets with nft or tc"))
    } else {
        Ok(())
    }
}

/// The index and the key of the partition that a queue pair on this port joins. The key is zero if
/// it is unknown.
pub(super) fn choose_partition(
    context: &Context,
    port: u8,
    options: &Options,
) -> Result<(u16, u16)> {
    let Some(wanted) = options.pkey else { return Ok((0, key(context, port, 0).unwrap_or(0))) };
    let keys = (0..).map_while(|index| Some((index, key(context, port, index)?)));
    let table: Vec<_> = keys.filter(|&(_, key)| names_a_partition(key)).collect();
    let entries = table.iter().copied().filter(|&(_, key)| same_partition(key, wanted));
    entries.max_by_key(|&(_, key)| key).ok_or_else(|| {
        let keys = table.iter().map(|(_, key)| format!("{key:#06x}"));
        let choices: Vec<_> = keys.chain(iter::once("the default".into())).collect();
        context.device().unsupported(format!(
            "port {port} is not in partition {wanted:#06x}: have the subnet manager add it, or \
             choose among {}",
            choices.join(", ")
        ))
    })
}

pub(super) fn check_service_level(
    device: &Device,
    link: LinkLayer,
    options: &Options,
) -> Result<()> {
    if link == LinkLayer::Ethernet && options.service_level.is_some_and(|it| it >= PRIORITIES) {
        return Err(device.unsupported("on RoCE the service level is a priority, from 0 to 7"));
    }
    Ok(())
}

/// rdma_cm takes the partition of the address's interface.
pub(super) fn check_partition(
    context: &Context,
    init: &ibv_qp_attr,
    options: &Options,
) -> Result<()> {
    let Some(wanted) = options.pkey else { return Ok(()) };
    match key(context, init.port_num, init.pkey_index).unwrap_or(0) {
        found if same_partition(found, wanted) => Ok(()),
        found => Err(context.device().unsupported(format!(
            "rdma_cm puts this address in partition {found:#06x}, not {wanted:#06x}: use the \
             address of that partition's IPoIB interface, or the tcp bootstrap"
        ))),
    }
}

/// Gives a path of rdma_cm's the traffic class, where that is this end's choice, and checks the rest.
pub(super) fn settle_path(
    context: &Context,
    path: &mut ibv_ah_attr,
    options: &Options,
) -> Result<()> {
    if options.traffic_class.is_none() && options.service_level.is_none() {
        return Ok(());
    }
    let remedy = if context.port_without_gids(path.port_num)?.link_layer == LinkLayer::Ethernet {
        path.grh.traffic_class = options.traffic_class.unwrap_or(path.grh.traffic_class);
        "it follows from the dialler's traffic class, by the interface's map of priorities"
    } else {
        "the subnet manager decides that, by its QoS policy"
    };
    for (what, wanted, found) in [
        ("traffic class", options.traffic_class, path.grh.traffic_class),
        ("service level", options.service_level, path.sl),
    ] {
        if let Some(wanted) = wanted.filter(|&wanted| wanted != found) {
            return Err(context.device().unsupported(format!(
                "rdma_cm's path has {what} {found}, not {wanted}: {remedy}; change it there, or \
                 use the tcp bootstrap"
            )));
        }
    }
    Ok(())
}

fn key(context: &Context, port: u8, index: u16) -> Option<u16> {
    let (query, mut key) = (context.verbs().ibv_query_pkey, 0);
    // SAFETY: the context is open, and `key` is writable.
    let code = unsafe { query(context.as_ptr(), port, index.into(), &mut key) };
    (code == 0).then_some(u16::from_be(key))
}
