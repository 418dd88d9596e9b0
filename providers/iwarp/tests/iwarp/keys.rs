//! The key table, and revoking a key that is in use.

use std::collections::HashSet;

use immring_core::Role;
use immring_core::provider::Access;
use immring_iwarp::{Breach, Denied, KeySlot, KeyTable, Memory};

use crate::frames::{read, split, terminate, write};
use crate::rig::Lone;

#[test]
fn thousands_of_keys_survive_growth_and_none_comes_back() {
    let mut memory = vec![0; 5000];
    let start = memory.as_mut_ptr();
    let mut table = KeyTable::new(Vec::new());
    let (mut held, mut issued) = (Vec::new(), HashSet::new());
    let locate = |table: &KeyTable<_>, key, at: *mut u8| {
        table.locate(key, at.addr() as u64, 1, Access::empty())
    };
    for offset in 0..memory.len() {
        let at = start.wrapping_add(offset);
        // SAFETY: the byte outlives the table, and nothing may write it.
        let mut register = || unsafe {
            table.register(at, 1, Access::empty()).unwrap_or_else(|| {
                table.grow(vec![KeySlot::EMPTY; 2 * table.capacity() + 1]);
                table.register(at, 1, Access::empty()).unwrap()
            })
        };
        let (kept, revoked) = (register(), register());
        assert!(issued.insert(kept) && issued.insert(revoked));
        assert!(table.revoke(revoked) && !table.revoke(revoked));
        assert_eq!(locate(&table, revoked, at), Err(Denied::Key));
        held.push((kept, at));
    }
    assert_eq!(table.grow(vec![KeySlot::EMPTY; 7]).len(), 7);
    assert_eq!((table.len(), table.revoke(0)), (held.len(), false));
    for (key, at) in held {
        assert_eq!(locate(&table, key, at), Ok(at));
        assert_eq!(locate(&table, key, at.wrapping_add(1)), Err(Denied::Bounds));
    }
}

#[test]
fn a_revoke_is_final_in_the_middle_of_a_segment() {
    let end = Lone::opened(Role::Acceptor, false);
    let grant = end.register(0, 20_000, Access::REMOTE_WRITE);
    let frame = write(grant, &[7; 20_000]);
    end.hear(&frame[..16 + 5000]);
    end.revoke(grant.key);
    end.hear(&frame[16 + 5000..]);
    assert!(end.get(0, 5000) == [7; 5000] && end.get(5000, 15_000) == [0; 15_000]);
    assert_eq!(end.failure(), Some(Breach::Write(Denied::Key).into()));
    assert_eq!(terminate(&end.said()), [0x11, 0]);
}

#[test]
fn a_revoke_is_final_for_a_response_that_is_being_sent() {
    const FIRST_FRAME: usize = 64_776;
    for sent in [0, 1000, FIRST_FRAME, FIRST_FRAME + 1000] {
        let end = Lone::opened(Role::Acceptor, false);
        let grant = end.register(0, 100_000, Access::REMOTE_READ);
        end.output.borrow_mut().capacity = sent;
        end.hear(&read(1, grant, 100_000));
        end.revoke(grant.key);
        end.put(0, &[b'#'; 100_000]);
        end.output.borrow_mut().capacity = usize::MAX;
        end.nic.serve();
        assert_eq!(end.failure(), Some(Breach::Read(Denied::Key).into()));
        assert!(end.output.borrow().is_shut);
        let said = end.said();
        if sent % FIRST_FRAME == 0 {
            assert_eq!((split(&said[sent..]).len(), terminate(&said)), (1, [1, 0]));
        } else {
            assert_eq!(said.len(), sent, "half a frame was followed by more");
        }
    }
}
