//! A ledger's disk can neither stall nor end the training.

use std::{fs::File, io::Read};

use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::stage::Stage;

#[test]
fn training_goes_on_while_the_ledgers_disk_hangs_and_nothing_is_lost() {
    let stage = Stage::new(4, 20);
    // A pipe that nobody reads takes 64 KiB, and then no more.
    let (data, pipe) = (stage.open(), stage.folder.path().join("ledger"));
    mknodat(CWD, &pipe, FileType::Fifo, Mode::RWXU, 0).unwrap();
    let mut loader = data.loader().batch_size(4).ledger(&pipe).build().unwrap();
    let mut reader = File::open(&pipe).unwrap();
    (0..500).for_each(|epoch| assert_eq!(stage.serve(loader.epoch(epoch)).len(), 4));

    let closing = std::thread::spawn(|| drop(loader));
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    closing.join().unwrap();
    assert!(text.len() > 1 << 17 && !text.contains("cut_short"));
    assert_eq!(text.matches(r#"{"event":"epoch""#).count(), 500);
}
