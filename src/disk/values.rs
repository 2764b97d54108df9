//! Local values. Their bytes lie in segments like any sample's, and the catalogue says where.

use bytes::Bytes;

use super::{
    DiskTier,
    folder::{VALUES, unusable},
    protocol::{Reply, Request},
    reader::Miss,
    writer::Refusal,
};
use crate::{
    Result,
    format::stored::{segment::Identity, table::RecordLocation},
    message::spelling::option,
    sys::Lock,
};

impl DiskTier {
    pub fn put_value(&self, key: &[u8], value: &[u8]) -> Result<()> {
        let identity = self.value_identity(key);
        let written = self.values.locked().append(&identity, value, false);
        // The old value goes even if the new one cannot be kept.
        self.set_value(&identity, written.clone().ok())?;
        written.map(drop).map_err(|refusal| match refusal {
            Refusal::Broken(error) => error,
            Refusal::Full => unusable(format_args!(
                "a value of {} does not fit in the cache of {}; raise {}",
                bytesize::ByteSize(value.len() as u64),
                bytesize::ByteSize(self.status().map_or(0, |status| status.capacity)),
                option("cache_size")
            )),
        })
    }

    pub fn get_value(&self, key: &[u8]) -> Option<Bytes> {
        let identity = self.value_identity(key);
        let reply = self.owner.call(Request::GetValue(identity.object));
        let Ok(Reply::Value(Some(place))) = reply else { return None };
        let value = self.reader.read(VALUES, &place.into(), &identity);
        if let Err(Miss::Damaged) = value {
            self.warn_of_damage();
        }
        value.ok()
    }

    pub fn remove_value(&self, key: &[u8]) -> Result<()> {
        self.set_value(&self.value_identity(key), None)
    }

    fn set_value(&self, identity: &Identity, place: Option<RecordLocation>) -> Result<()> {
        match self.owner.call(Request::SetValue(identity.object, place))? {
            Reply::Done => Ok(()),
            other => Err(other.into_error()),
        }
    }

    /// Also marks the values as in use.
    fn value_identity(&self, key: &[u8]) -> Identity {
        self.values_usage.get_or_init(|| self.owner.hold(VALUES, None)).touch();
        Identity::new(&blake3::hash(b"local values"), key, "")
    }
}
