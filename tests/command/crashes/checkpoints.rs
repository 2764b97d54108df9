//! Checkpoints that are staged by one process and uploaded by another.

use std::{collections::BTreeSet, fs, process::Command};

use crate::{support::bytes_of, user::User};

const FILES: [&str; 2] = ["model", "optimiser"];
const SIZE: usize = 5000;

#[derive(Default)]
pub struct Saves {
    begun: u64,
    /// The save under way, unless the folder was deleted under it.
    current: Option<String>,
    /// Those that were reported as staged, and have not been seen in the store yet.
    owed: BTreeSet<String>,
    checked: BTreeSet<String>,
}

fn content(name: &str, file: &str) -> Vec<u8> {
    bytes_of(&format!("{name}/{file}"), SIZE)
}

impl Saves {
    pub fn begin(&mut self, user: &User) -> Command {
        self.begun += 1;
        let name = self.current.insert(format!("step-{}", self.begun));
        FILES.iter().for_each(|file| user.write(&format!("state/{file}"), content(name, file)));
        user.command(&format!("checkpoint put saved {name} state --no-wait"))
    }

    /// Its word counts, even if it was killed just after.
    pub fn end(&mut self, said: &str) {
        self.owed.extend(self.current.take().filter(|_| said.starts_with("staged")));
    }

    /// The folder is about to be deleted, which only a committed checkpoint outlives.
    pub fn rescue(&mut self, user: &User) {
        self.current = None;
        self.check(user);
    }

    /// All that was staged can be committed, and all that is committed is whole.
    pub fn check(&mut self, user: &User) {
        user.run("checkpoint flush").succeeds();
        for found in user.json("checkpoint list saved")["checkpoints"].as_array().unwrap() {
            let name = found["name"].as_str().unwrap();
            if found["state"] == "committed" && self.checked.insert(name.to_owned()) {
                user.run(&format!("checkpoint get saved {name} loaded --cache-size 0")).succeeds();
                for file in FILES {
                    let loaded = fs::read(user.path("loaded").join(file)).unwrap();
                    assert!(loaded == content(name, file), "{file} of {name} has wrong bytes");
                }
                fs::remove_dir_all(user.path("loaded")).unwrap();
                self.owed.remove(name);
            }
        }
        assert!(self.owed.is_empty(), "{:?} were staged and are lost", self.owed);
    }

    pub fn checked(&self) -> u64 {
        self.checked.len() as u64
    }
}
