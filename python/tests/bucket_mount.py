"""A FUSE mount of a folder, with only the calls that a mount of a bucket has.

    bucket_mount.py FOLDER MOUNT_POINT NAME

As on Mountpoint, a file is written once and in order, appears when it is synced or closed, and
has no rename, link or mode. Under the name `gcsfuse` it can be renamed.
"""

import errno
import itertools
import os
import stat
import sys

from fuse import FUSE, FuseOSError, Operations


class Bucket(Operations):
    use_ns = True

    def __init__(self, folder, can_rename):
        self.folder, self.can_rename = folder, can_rename
        self.writing, self.handles = {}, itertools.count(1)

    def getattr(self, path, handle=None):
        if path in self.writing:
            size = len(self.writing[path][1])
            return {"st_mode": stat.S_IFREG | 0o644, "st_size": size, "st_nlink": 1}
        found = os.lstat(self.folder + path)
        times = dict.fromkeys(["st_mtime", "st_ctime"], found.st_mtime_ns)
        return {"st_mode": found.st_mode, "st_size": found.st_size, "st_nlink": 1, **times}

    def readdir(self, path, handle):
        return [".", "..", *os.listdir(self.folder + path)]

    def open(self, path, flags):
        if flags & os.O_ACCMODE != os.O_RDONLY or path in self.writing:
            raise FuseOSError(errno.EPERM)
        return next(self.handles)

    def read(self, path, size, offset, handle):
        with open(self.folder + path, "rb") as file:
            return os.pread(file.fileno(), size, offset)

    def create(self, path, mode):
        self.writing[path] = next(self.handles), bytearray()
        return self.writing[path][0]

    def write(self, path, data, offset, handle):
        if path not in self.writing or offset != len(self.writing[path][1]):
            raise FuseOSError(errno.EINVAL)
        self.writing[path][1].extend(data)
        return len(data)

    def flush(self, path, handle):
        if self.writing.get(path, [None])[0] == handle:
            with open(self.folder + path, "wb") as file:
                file.write(self.writing.pop(path)[1])

    def fsync(self, path, datasync, handle):
        self.flush(path, handle)

    def mkdir(self, path, mode):
        os.mkdir(self.folder + path)

    def rmdir(self, path):
        os.rmdir(self.folder + path)

    def unlink(self, path):
        if path in self.writing:
            raise FuseOSError(errno.EPERM)
        os.unlink(self.folder + path)

    def rename(self, old, new):
        if not self.can_rename:
            raise FuseOSError(errno.ENOSYS)
        os.rename(self.folder + old, self.folder + new)

    def refuse(self, *_):
        raise FuseOSError(errno.ENOSYS)

    link = symlink = chmod = truncate = fsyncdir = refuse


if __name__ == "__main__":
    folder, point, name = sys.argv[1:]
    options = {"foreground": True, "nothreads": True, "big_writes": True, "hard_remove": True}
    FUSE(Bucket(folder, name == "gcsfuse"), point, fsname=name, **options)
