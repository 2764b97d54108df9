//! No bytes on the socket make either side panic.

use std::{path::Path, sync::Arc};

use super::{
    folder::{Folder, Name},
    owner_server::OwnerServer,
    protocol::{self, CapacityRequest, Reply, Request},
};
use crate::format::stored::codec;

const MOST_REQUESTS: usize = 32;

/// Reads the bytes as replies and as requests, which an owner of the empty folder `scratch` answers.
pub fn socket_message(bytes: &[u8], scratch: &Path) {
    let _ = protocol::greet(&mut std::io::Cursor::new([&[0; 12], bytes].concat()));
    let mut rest = bytes;
    while let Ok(reply) = protocol::receive::<Reply>(&mut rest) {
        assert!(codec::decode::<Reply>(&codec::encode(&reply)).is_some());
        reply.into_error();
    }

    let mut rest = bytes;
    let requests = std::iter::from_fn(|| protocol::receive::<Request>(&mut rest).ok());
    let requests: Vec<_> = requests.take(MOST_REQUESTS).collect();
    if requests.is_empty() {
        return;
    }
    let folder = Arc::new(Folder::open(scratch, None).expect("the scratch folder is empty"));
    let server =
        OwnerServer::start(&folder, CapacityRequest { capacity: Some(4 << 20), inherited: false });
    let server = server.ok().flatten().expect("the scratch folder has no owner");
    let mut granted = Vec::new();
    for request in requests {
        let Some(request) = aimed(request, &granted) else { continue };
        if let Some(Reply::Granted { name, .. }) = server.answer(request) {
            granted.push(name);
        }
    }
}

/// A fuzzer cannot guess the names that were granted, so low numbers stand for them. Only requests
/// that cannot reach outside the folder are carried out.
fn aimed(mut request: Request, granted: &[Name]) -> Option<Request> {
    let names = match &mut request {
        Request::Notes(name)
        | Request::Describe(name, _)
        | Request::Seal(name, _)
        | Request::Publish { draft: name, .. } => std::slice::from_mut(name),
        Request::Remove(names) => names,
        Request::Hold(hold) => &mut hold.files,
        Request::SetCapacity { .. }
        | Request::Attach { .. }
        | Request::Reindexed { .. }
        | Request::Grant { .. }
        | Request::Draft { .. }
        | Request::Shared { .. }
        | Request::GetValue { .. }
        | Request::SetValue { .. }
        | Request::Reserve { .. }
        | Request::Status => &mut [],
        #[allow(unreachable_patterns)]
        _ => return None,
    };
    for name in names {
        *name = granted.get(name.id as usize).copied().unwrap_or(*name);
    }
    Some(request)
}

#[cfg(test)]
mod tests {
    use super::{
        super::{catalogue::Reindexed, folder::Kind, protocol::Hold},
        *,
    };
    use crate::{
        format::stored::{segment::Note, table::RecordLocation},
        fuzz::seeds::try_seeds,
        policy::eviction::Purpose,
    };

    fn framed(messages: &[impl serde::Serialize]) -> Vec<u8> {
        let mut bytes = Vec::new();
        messages.iter().for_each(|message| protocol::send(&mut bytes, message).unwrap());
        bytes
    }

    #[test]
    fn the_seeds_of_socket_message_pass() {
        let [first, table, manifest] =
            [(Kind::Segment, 0), (Kind::Table, 99), (Kind::Manifest, 99)].map(|(kind, id)| Name {
                dataset: 1,
                kind,
                id,
            });
        let notes = vec![Note { object: 1, version: 2, position: 3, len: 400 }; 2];
        let place = Some(RecordLocation { segment: 0, offset: 32, len: 400 });
        let grant =
            |purpose| Request::Grant { dataset: 1, table: 0, purpose, needed: 900, previous: 0 };
        let seeds = [
            framed(&[
                Request::Hold(Hold { process: 1, files: vec![table], datasets: vec![1] }),
                Request::Attach { table, store: "a".into(), samples: 300, sample_bytes: 400 },
                Request::Reindexed { table, news: Reindexed::default() },
                Request::Shared(1),
                Request::Status,
            ]),
            framed(&[
                grant(Purpose::Sample),
                Request::Seal(first, notes.clone()),
                Request::Describe(first, notes.clone()),
                Request::Notes(first),
                Request::SetCapacity(CapacityRequest { capacity: Some(1 << 20), inherited: false }),
            ]),
            framed(&[
                grant(Purpose::Value),
                Request::SetValue([7; 16], place),
                Request::GetValue([7; 16]),
                Request::Remove(vec![first]),
            ]),
            framed(&[
                Request::Draft { dataset: 1, bytes: 500 },
                Request::Publish { draft: first, manifest },
            ]),
            framed(&[Reply::Notes(Some(notes)), Reply::Value(place), Reply::Failed("no".into())]),
        ];
        try_seeds("socket_message", seeds, |bytes| {
            socket_message(bytes, tempfile::tempdir().unwrap().path())
        });
    }
}
