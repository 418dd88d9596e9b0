//! The part of sysfs through which libibverbs and tools find the device.

use std::net::Ipv6Addr;
use std::path::Path;
use std::{fs, io};

use crate::contract::{DEVICE_NUMBER, GID_TABLE_LEN, GUID, PART, Port};

const VENDOR: u32 = 0x15b3;
const PCI: &str = "devices/pci0000:00/0000:00:05.0";

pub(crate) fn create(root: &Path, port: Port) -> io::Result<()> {
    let put = |folder: &Path, name: &str, text: &str| {
        let file = folder.join(name);
        fs::create_dir_all(file.parent().unwrap_or(folder))?;
        fs::write(file, format!("{text}\n"))
    };

    let verbs = root.join("class/infiniband_verbs");
    put(&verbs, "abi_version", "6")?;
    put(&verbs, "uverbs0/ibdev", "mlx5_0")?;
    put(&verbs, "uverbs0/abi_version", "1")?;
    put(&verbs, "uverbs0/dev", &format!("{}:{}", DEVICE_NUMBER.0, DEVICE_NUMBER.1))?;

    let pci = root.join(PCI);
    put(&pci, "modalias", &format!("pci:v{VENDOR:08X}d{PART:08X}sv{VENDOR:08X}sd00000001"))?;
    put(&pci, "vendor", &format!("{VENDOR:#06x}"))?;
    put(&pci, "device", &format!("{PART:#06x}"))?;

    let device = pci.join("infiniband/mlx5_0");
    put(&device, "node_type", "1: CA")?;
    put(&device, "node_guid", &colon_hex(GUID.into())[20..])?;
    put(&device, "board_id", "model")?;
    fs::create_dir_all(root.join("class/infiniband"))?;
    std::os::unix::fs::symlink(&device, root.join("class/infiniband/mlx5_0"))?;
    std::os::unix::fs::symlink(&pci, device.join("device"))?;
    std::os::unix::fs::symlink(&pci, verbs.join("uverbs0/device"))?;

    let folder = device.join("ports/1");
    for (index, key) in port.pkeys().iter().enumerate() {
        put(&folder, &format!("pkeys/{index}"), &format!("{key:#06x}"))?;
    }
    put(&folder, "lid", &format!("{:#x}", port.lid()))?;
    put(&folder, "state", "4: ACTIVE")?;
    put(&folder, "link_layer", if port == Port::Roce { "Ethernet" } else { "InfiniBand" })?;
    for index in 0..GID_TABLE_LEN {
        let gid = port.gids().get(usize::from(index));
        put(&folder, &format!("gids/{index}"), &colon_hex(gid.map_or(0, |gid| gid.value)))?;
        if port == Port::Roce {
            // The kernel fails the read for an empty entry, which libibverbs takes for version 1.
            let kind = if gid.is_some_and(|gid| gid.roce_v2) { "RoCE v2" } else { "IB/RoCE v1" };
            put(&folder, &format!("gid_attrs/types/{index}"), kind)?;
            if gid.is_some() {
                put(&folder, &format!("gid_attrs/ndevs/{index}"), "lo")?;
            }
        }
    }
    Ok(())
}

fn colon_hex(value: u128) -> String {
    Ipv6Addr::from_bits(value).segments().map(|group| format!("{group:04x}")).join(":")
}
