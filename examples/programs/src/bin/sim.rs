//! The no_std core on the simulated device, as firmware would use it: the caller supplies the
//! memory, and nothing blocks.

use std::cell::RefCell;
use std::ptr::NonNull;

use immring_core::provider::Access;
use immring_core::{Memory, Params, Region, Role, Setup};
use immring_examples::Result;
use immring_sim::{Fabric, Options, Side, open};

const PARAMS: Params = Params::new(4096);

#[repr(C, align(8))]
struct Storage([u8; PARAMS.exposed_bytes()], [u8; PARAMS.private_bytes()]);

fn main() -> Result {
    let mut storage = [const { Storage([0; _], [0; _]) }; 2];
    let [first, second] = &mut storage;
    let fabric = RefCell::new(Fabric::new(Options::default())?);
    let set_up = |side, role, Storage(ring, private): &mut Storage| -> Result<_> {
        let register = |bytes: &mut [u8], access: Access| -> Result<Region> {
            let (len, start) = (bytes.len(), NonNull::from(bytes).cast());
            // SAFETY: the storage outlives the fabric, and only the link uses it.
            let keys = unsafe { fabric.borrow_mut().register(side, start.as_ptr(), len, access) }?;
            let key = if access.contains(Access::REMOTE_WRITE) {
                keys.remote_key
            } else {
                keys.local_key
            };
            Ok(Region { start, len, addr: keys.addr, key })
        };
        let exposed = register(ring, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
        let memory = Memory { exposed, private: register(private, Access::LOCAL_WRITE)? };
        let (queue_pair, completions) = open(&fabric, side);
        // SAFETY: the queues are new, and the memory is registered as `Memory` asks.
        Ok(unsafe { Setup::new(queue_pair, completions, memory, &PARAMS, role) }?)
    };
    let mut a = set_up(Side::A, Role::Connector, first)?;
    let mut b = set_up(Side::B, Role::Acceptor, second)?;
    while !(a.poll()? & b.poll()?) {}
    let (a, b) = (a.finish(), b.finish());

    a.try_send(b"hello from firmware")?;
    let message = b.try_recv()?.ok_or("the peer has closed")?;
    let mut text = [0; 32];
    let len = message.copy_to(0, &mut text);
    println!("{}", str::from_utf8(&text[..len])?);
    Ok(())
}
