//! Disaggregated serving: how a request learns that it is only a prefill or only a decode.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::call::Call;
use super::engine::Role;
use super::error::Refusal;

/// SGLang's bootstrap rooms, shared by a fleet. There is at most one for each open request.
#[derive(Default)]
pub struct Rooms(Mutex<HashMap<u64, watch::Sender<Room>>>);

/// One side's place in a room. Leaving before the prefill is done fails the other side.
pub struct Seat {
    rooms: Arc<Rooms>,
    number: u64,
    room: watch::Sender<Room>,
    pub role: Role,
}

#[derive(Clone, Copy, Default)]
struct Room {
    has_prefill: bool,
    has_decode: bool,
    prefilled: bool,
    left: bool,
}

/// How long SGLang waits for the other side.
const PATIENCE: Duration = Duration::from_secs(300);

/// The role that vLLM's `kv_transfer_params` asks for.
pub fn requested_role(call: &Call) -> Result<Role, Refusal> {
    let params = &call.body["kv_transfer_params"];
    if params["do_remote_decode"] == true {
        Ok(Role::Prefill)
    } else if params["do_remote_prefill"] != true {
        Ok(Role::Whole)
    } else if params["remote_engine_id"].is_string() && params["remote_block_ids"].is_array() {
        Ok(Role::Decode)
    } else {
        Err(Refusal::invalid("kv_transfer_params", "Copy `kv_transfer_params` from the prefill's response."))
    }
}

/// What a vLLM prefill returns for the decode request to carry.
pub fn transfer_params(call: &Call, address: SocketAddr, blocks: u32) -> Value {
    json!({
        "do_remote_prefill": true,
        "do_remote_decode": false,
        "remote_engine_id": format!("sim-{}", address.port()),
        "remote_request_id": call.id,
        "remote_block_ids": (0..blocks).collect::<Vec<_>>(),
        "remote_host": address.ip(),
        "remote_port": address.port(),
        "tp_size": 1,
    })
}

impl Rooms {
    /// Takes a seat, and waits until its work can start: a prefill for its decode to arrive, and
    /// a decode for its prefill to be done.
    pub async fn join(self: &Arc<Self>, number: u64, role: Role) -> Result<Seat, Refusal> {
        let room = self.0.lock().entry(number).or_default().clone();
        let seated = room.send_if_modified(|room| {
            let side = if role == Role::Prefill { &mut room.has_prefill } else { &mut room.has_decode };
            !std::mem::replace(side, true)
        });
        if !seated {
            let message = "This room already has such a side. Does the simulator run with --prefill?";
            return Err(Refusal::invalid("bootstrap_room", message));
        }
        let mut changes = room.subscribe();
        let seat = Seat { rooms: self.clone(), number, room, role };
        let ready = |room: &Room| if role == Role::Prefill { room.has_decode } else { room.prefilled };
        match tokio::time::timeout(PATIENCE, changes.wait_for(|room| ready(room) || room.left)).await {
            Ok(Ok(room)) if room.prefilled || !room.left => Ok(seat),
            _ => Err(Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "The room's other side is missing.")),
        }
    }
}

impl Seat {
    pub fn prefilled(self) {
        self.room.send_modify(|room| room.prefilled = true);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.room.send_modify(|room| room.left = true);
        let mut rooms = self.rooms.0.lock();
        if rooms.get(&self.number).is_some_and(|room| room.same_channel(&self.room)) {
            rooms.remove(&self.number);
        }
    }
}
