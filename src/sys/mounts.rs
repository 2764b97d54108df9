//! The file systems that are mounted. Only Linux says.

use std::path::Path;

const NETWORK: &[&str] = &[
    "afs",
    "beegfs",
    "ceph",
    "ceph-fuse",
    "cifs",
    "gcsfuse",
    "glusterfs",
    "gpfs",
    "juicefs",
    "lustre",
    "nfs",
    "nfs4",
    "panfs",
    "rclone",
    "s3fs",
    "smb3",
    "sshfs",
    "wekafs",
];

/// The kind of network file system that `device` is, if it is one.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) fn network_kind(device: u64) -> Option<String> {
    let device = device as rustix::fs::Dev;
    find(&mountinfo()?, &format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device)))
}

/// Where the file system that holds `path` is mounted. It is not asked, since it may hang.
pub(crate) fn mount_point(path: &str) -> Option<String> {
    innermost(&mountinfo()?, path)
}

fn mountinfo() -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read("/proc/self/mountinfo").ok()?).into_owned())
}

fn innermost(mounts: &str, path: &str) -> Option<String> {
    let points =
        mounts.lines().filter_map(|line| Some(line.split(' ').nth(4)?.replace("\\040", " ")));
    points.filter(|point| Path::new(path).starts_with(point)).max_by_key(String::len)
}

fn find(mounts: &str, device: &str) -> Option<String> {
    let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some(device))?;
    let kind = mount.split_once(" - ")?.1.split(' ').next()?;
    NETWORK.contains(&kind.strip_prefix("fuse.").unwrap_or(kind)).then(|| kind.to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn network_mounts_are_told_by_their_device() {
        let mounts = "25 1 259:2 / / rw shared:1 - ext4 /dev/nvme0n1p2 rw\n\
                      61 25 0:53 / /home rw - nfs4 files:/home rw\n\
                      62 25 0:54 / /jfs rw shared:9 - fuse.juicefs JuiceFS:x rw\n\
                      63 25 0:55 / /box rw - fuse.fuse-overlayfs none rw";
        let kinds =
            ["259:2", "0:53", "0:54", "0:55", "9:9"].map(|device| super::find(mounts, device));
        assert_eq!(kinds, [None, Some("nfs4".into()), Some("fuse.juicefs".into()), None, None]);
        let points = ["/home/a", "/homes"].map(|path| super::innermost(mounts, path).unwrap());
        assert_eq!(points, ["/home", "/"]);
    }
}
