//! The file systems that are mounted. Only Linux says.

use std::path::Path;

const NETWORK: &[&str] = &[
    "9p",
    "afs",
    "beegfs",
    "ceph",
    "cifs",
    "glusterfs",
    "gpfs",
    "lustre",
    "nfs",
    "nfs4",
    "panfs",
    "smb3",
    "virtiofs",
    "wekafs",
];
/// Any other FUSE mount may be of a server.
const LOCAL_FUSE: &[&str] =
    &["bindfs", "encfs", "fuse-overlayfs", "gocryptfs", "mergerfs", "unionfs", "unionfs-fuse"];
/// These have the calls of a disk. Any other may be a bucket's.
const WHOLE_FUSE: &[&str] =
    &["ceph-fuse", "daos", "glusterfs", "juicefs", "mfs", "seaweedfs", "sshfs"];
const BUCKETS: &[&str] = &[
    "blobfuse",
    "blobfuse2",
    "gcsfuse",
    "geesefs",
    "goofys",
    "mountpoint-s3",
    "ossfs",
    "rclone",
    "s3fs",
];

/// A file system that other nodes may have mounted too.
#[derive(Debug, Clone, PartialEq, Eq, derive_more::Display)]
#[display("{name}")]
pub(crate) struct SharedMount {
    pub name: String,
    is_fuse: bool,
}

impl SharedMount {
    pub fn is_a_bucket(&self) -> bool {
        self.is_fuse && BUCKETS.contains(&&*self.name)
    }

    /// Whether it may lack renames, or writes anywhere but at a file's end.
    pub fn may_be_a_bucket(&self) -> bool {
        self.is_fuse && !WHOLE_FUSE.contains(&&*self.name)
    }
}

/// The network file system that `device` is, if it is one.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) fn network_kind(device: u64) -> Option<SharedMount> {
    let device = device as rustix::fs::Dev;
    find(&mountinfo()?, &format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device)))
}

/// The same for a path without links, which need not exist. It is not asked, since it may hang.
pub(crate) fn network_kind_at(path: &str) -> Option<SharedMount> {
    let mounts = mountinfo()?;
    let point = innermost(&mounts, path)?;
    kind(mounts.lines().rfind(|line| mounted_at(line).as_ref() == Some(&point))?)
}

/// Where the file system that holds `path` is mounted. It is not asked, since it may hang.
pub(crate) fn mount_point(path: &str) -> Option<String> {
    innermost(&mountinfo()?, path)
}

fn mountinfo() -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read("/proc/self/mountinfo").ok()?).into_owned())
}

fn mounted_at(line: &str) -> Option<String> {
    Some(line.split(' ').nth(4)?.replace("\\040", " "))
}

fn innermost(mounts: &str, path: &str) -> Option<String> {
    let points = mounts.lines().filter_map(mounted_at);
    points.filter(|point| Path::new(path).starts_with(point)).max_by_key(String::len)
}

fn find(mounts: &str, device: &str) -> Option<SharedMount> {
    kind(mounts.lines().find(|line| line.split(' ').nth(2) == Some(device))?)
}

fn kind(line: &str) -> Option<SharedMount> {
    let mut fields = line.split_once(" - ")?.1.split(' ');
    let (kind, source) = (fields.next()?, fields.next()?);
    let (name, is_fuse) = match kind.strip_prefix("fuse.") {
        Some(name) => (name, true),
        // Some name themselves only as the source.
        None if kind == "fuse" => {
            let known = [BUCKETS, WHOLE_FUSE, LOCAL_FUSE].concat().contains(&source);
            (if known { source } else { kind }, true)
        }
        None => (kind, false),
    };
    // A sandbox such as gVisor or Kata has its own disk as one of these.
    let is_a_sandboxs = matches!(name, "9p" | "virtiofs") && mounted_at(line)? == "/";
    let is_shared = if is_fuse { !LOCAL_FUSE.contains(&name) } else { NETWORK.contains(&name) };
    (is_shared && !is_a_sandboxs).then(|| SharedMount { name: name.to_owned(), is_fuse })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn network_mounts_are_told_by_their_device() {
        let mounts = "25 1 259:2 / / rw shared:1 - ext4 /dev/nvme0n1p2 rw\n\
                      61 25 0:53 / /home rw - nfs4 files:/home rw\n\
                      62 25 0:54 / /jfs rw shared:9 - fuse.juicefs JuiceFS:x rw\n\
                      63 25 0:55 / /box rw - fuse.fuse-overlayfs none rw\n\
                      64 25 0:56 / /host rw - virtiofs share rw\n\
                      65 25 0:57 / /mnt/c rw - 9p drvfs rw\n\
                      66 25 0:58 / /s3 rw - fuse mountpoint-s3 rw\n\
                      67 25 0:59 / /own rw - fuse /dev/fuse rw\n\
                      68 25 0:60 / /gcs rw - fuse.gcsfuse bucket rw\n\
                      69 25 8:17 / /usb rw - fuseblk /dev/sdb1 rw\n\
                      70 1 0:61 / / rw - 9p none rw";
        let kind = |device: &str| {
            find(mounts, device).map(|it| (it.name.clone(), it.may_be_a_bucket(), it.is_a_bucket()))
        };
        for local in ["259:2", "0:55", "9:9", "8:17", "0:61"] {
            assert_eq!(kind(local), None, "{local}");
        }
        for (device, name, may_be_a_bucket, is_a_bucket) in [
            ("0:53", "nfs4", false, false),
            ("0:54", "juicefs", false, false),
            ("0:56", "virtiofs", false, false),
            ("0:57", "9p", false, false),
            ("0:58", "mountpoint-s3", true, true),
            ("0:59", "fuse", true, false),
            ("0:60", "gcsfuse", true, true),
        ] {
            assert_eq!(kind(device), Some((name.to_owned(), may_be_a_bucket, is_a_bucket)));
        }
        let points = ["/home/a", "/homes"].map(|path| innermost(mounts, path).unwrap());
        assert_eq!(points, ["/home", "/"]);
    }
}
