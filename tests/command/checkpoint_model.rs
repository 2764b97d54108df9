//! A store that several jobs, clocks and values of `keep` share, beside a user who copies, links,
//! restores and adds files. After each step it is held against a model of what may have gone.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::symlink,
    time::{Duration, SystemTime},
};

use tailcut::{CheckpointState, blocking::Cache, internal::Random};

use crate::{
    checkpoints::{State, state_in},
    user::{User, copy},
};

/// How many seconds each node's clock is ahead.
const CLOCKS: [i64; 3] = [0, 600, -600];

#[derive(Debug, Clone)]
struct Save {
    name: String,
    /// What its one file holds, which no other save's does.
    text: String,
    /// By the true clock.
    began: (SystemTime, SystemTime),
}

struct World {
    user: User,
    reader: Cache,
    random: Random,
    steps: Vec<String>,
    saves: BTreeMap<String, Save>,
    /// The saves that each node has staged, in order.
    staged: [Vec<Save>; 3],
    /// Each name in the store with its text, oldest first.
    committed: Vec<(String, String)>,
    /// The names that the user has copied, linked or put back, and those that links lead to.
    held: BTreeSet<String>,
    linked_to: BTreeSet<String>,
    backups: BTreeSet<String>,
    own_files: Vec<String>,
    other_run: State,
    counts: BTreeMap<&'static str, u64>,
}

/// What a program was asked to do.
#[derive(Default)]
struct Asked {
    /// The saves that it is to commit, and of those the ones that it counts as its own.
    saves: Vec<Save>,
    own: Vec<Save>,
    keep: Option<usize>,
}

fn series(name: &str) -> &str {
    name.trim_end_matches(|c: char| c.is_ascii_digit())
}

#[test]
#[ignore = "needs faketime; run scripts/test"]
fn nothing_goes_but_what_was_asked_and_every_wait_that_returned_has_its_checkpoint() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let mut counts = BTreeMap::<_, u64>::new();
    for seed in setting("TAILCUT_TEST_SEED", 0)..setting("TAILCUT_TEST_SEEDS", 3) {
        let mut world = World::new(seed);
        (0..70).for_each(|_| world.step());
        world
            .counts
            .into_iter()
            .for_each(|(what, count)| *counts.entry(what).or_default() += count);
    }
    println!("{counts:?}");
    for what in ["pruned", "overwritten", "refused", "copied", "linked", "put back", "added"] {
        assert!(counts.contains_key(what), "nothing was {what}: {counts:?}");
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let user = User::new();
        user.write("model", "other run");
        user.run("checkpoint put other step-0 model").succeeds();
        fs::create_dir(user.path("run"))
            .and_then(|()| fs::create_dir(user.path("backup")))
            .unwrap();
        symlink("../other/step-0", user.path("run/step-0")).unwrap();
        Self {
            reader: Cache::builder(user.path("reader")).capacity(0).open().unwrap(),
            random: Random::new("store", &[seed]),
            steps: vec![format!("seed {seed}")],
            saves: BTreeMap::new(),
            staged: Default::default(),
            committed: vec![("step-0".into(), "other run".into())],
            held: BTreeSet::from(["step-0".into()]),
            linked_to: BTreeSet::new(),
            backups: BTreeSet::new(),
            own_files: Vec::new(),
            other_run: state_in(&user.path("other")),
            counts: BTreeMap::new(),
            user,
        }
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> Option<T> {
        items.get(self.random.below(items.len().max(1) as u64) as usize).cloned()
    }

    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn step(&mut self) {
        let node = self.random.below(3) as usize;
        let keep = self.pick(&[None, None, Some(1), Some(2), Some(3)]).unwrap();
        let asked = match self.random.below(12) {
            0..=3 => self.put(node, keep, true),
            4..=5 => self.put(node, keep, false),
            6 => self.flush(node, keep),
            habit => {
                self.meddle(habit);
                Asked::default()
            }
        };
        self.check(&asked);
    }

    fn run(&mut self, node: usize, keep: Option<usize>, line: &str) -> bool {
        let keep = keep.map(|count| format!("--keep {count}")).unwrap_or_default();
        let line = format!("checkpoint {line} {keep} --cache-dir node-{node}");
        let ran = self.user.run_ahead(CLOCKS[node], &line);
        self.steps.push(format!("{line}: {}", ran.stderr));
        assert!(ran.status == Some(0) || ran.stderr.contains("saved later"), "{:#?}", self.steps);
        ran.status == Some(0)
    }

    fn put(&mut self, node: usize, keep: Option<usize>, waits: bool) -> Asked {
        let text = self.steps.len().to_string();
        let name = self
            .pick(&["step-N", "step-N", "step-N", "epoch-N", "best"])
            .unwrap()
            .replace('N', &text);
        self.user.write("model", &text);
        let overwrite = if name == "best" { "--overwrite" } else { "" };
        let line =
            format!("put run {name} model {overwrite} {}", if waits { "" } else { "--no-wait" });
        let before = SystemTime::now();
        assert!(self.run(node, keep, &line), "{:#?}", self.steps);
        let save = Save { name, text: text.clone(), began: (before, SystemTime::now()) };
        self.saves.insert(text, save.clone());
        self.staged[node].push(save.clone());
        match waits {
            true => Asked { saves: std::mem::take(&mut self.staged[node]), own: vec![save], keep },
            false => Asked::default(),
        }
        .tidied(self, node, waits)
    }

    fn flush(&mut self, node: usize, keep: Option<usize>) -> Asked {
        self.run(node, keep, "flush");
        let saves = std::mem::take(&mut self.staged[node]);
        Asked { own: saves.clone(), saves, keep }.tidied(self, node, true)
    }

    fn meddle(&mut self, habit: u64) {
        let mut names: Vec<_> = self.committed.iter().map(|(name, _)| name.clone()).collect();
        names.retain(|name| !self.held.contains(name) && name != "best");
        let (Some(name), number) = (self.pick(&names), self.steps.len()) else { return };
        let path = |name: &str| self.user.path(&format!("run/{name}"));
        let backup = |name: &str| self.user.path(&format!("backup/{name}"));
        let gone = self
            .backups
            .iter()
            .find(|name| self.committed.iter().all(|(it, _)| it != *name))
            .cloned();
        let (what, held) = match (habit, gone) {
            (7, _) => {
                copy(&path(&name), &path(&format!("step-{number}")));
                ("copied", Some(format!("step-{number}")))
            }
            (8, _) if number % 2 == 0 => {
                symlink(&name, path(&format!("step-{number}"))).unwrap();
                self.linked_to.insert(name.clone());
                ("linked", Some(format!("step-{number}")))
            }
            (9 | 10, Some(gone)) => {
                copy(&backup(&gone), &self.user.path("run"));
                ("put back", Some(gone))
            }
            (8..=10, _) => {
                copy(&path(&name), &self.user.path("backup"));
                self.backups.insert(name.clone());
                ("backed up", None)
            }
            _ => {
                let attempts = fs::read_dir(path(&name)).unwrap().flatten();
                for folder in attempts
                    .map(|it| it.file_name().into_string().unwrap())
                    .filter(|it| !it.starts_with("notes"))
                {
                    self.own_files.push(format!("run/{name}/{folder}/notes-{number}"));
                    self.user.write(self.own_files.last().unwrap(), "mine");
                }
                ("added", None)
            }
        };
        self.steps.push(format!("{what} {name}: {held:?}"));
        self.held.extend(held);
        self.count(what);
    }

    /// The committed checkpoints, each loaded.
    fn look(&self) -> Vec<(String, String)> {
        let store = self.reader.checkpoints(self.user.path("run")).uploads(false).open().unwrap();
        let load = |found: tailcut::Checkpoint| {
            let text =
                fs::read_to_string(store.fetch(&found.name).unwrap().path().join("model")).unwrap();
            if let Some(Save { began, .. }) = self.saves.get(&text) {
                let doubt = Duration::from_secs(30);
                assert!((began.0 - doubt..began.1 + doubt).contains(&found.saved), "{found:?}");
            }
            (found.name, text)
        };
        store.list().unwrap().into_iter().map(load).collect()
    }

    fn check(&mut self, asked: &Asked) {
        let (now, steps) = (self.look(), self.steps.clone());
        let has =
            |name: &str, text: &str| now.iter().position(|it| (&*it.0, &*it.1) == (name, text));
        let number = |text: &str| text.parse::<usize>().unwrap_or(0);
        let counted = |name: &str| {
            let peers =
                now.iter().filter(|(it, _)| series(it) == series(name) && !self.held.contains(it));
            peers.map(|(_, text)| number(text)).collect::<Vec<_>>()
        };
        // Of a series, how many checkpoints after this one are no later than the program's newest.
        let successors = |name: &str, text: &str| {
            let own = asked.own.iter().filter(|it| series(&it.name) == series(name));
            let newest =
                own.filter(|it| has(&it.name, &it.text).is_some()).map(|it| number(&it.text)).max();
            counted(name).into_iter().filter(|&it| it > number(text) && Some(it) <= newest).count()
        };
        let may_be_pruned = |name: &str, text: &str| {
            asked.keep.is_some_and(|keep| successors(name, text) >= keep)
                && !self.held.contains(name)
                && !self.linked_to.contains(name)
        };
        let mut events = Vec::new();
        let expected = self
            .committed
            .iter()
            .cloned()
            .chain(asked.saves.iter().map(|it| (it.name.clone(), it.text.clone())));
        for (name, text) in expected {
            let is_replaced =
                asked.saves.iter().any(|it| it.name == name && number(&it.text) > number(&text));
            match has(&name, &text) {
                Some(_) => {
                    assert!(!may_be_pruned(&name, &text), "{name} stays: {now:?} after {steps:#?}")
                }
                None if is_replaced => events.push("overwritten"),
                None if may_be_pruned(&name, &text) => events.push("pruned"),
                None => panic!("{name} ({text}) is lost: {now:?} after {steps:#?}"),
            }
        }
        assert!(now.iter().map(|(_, text)| number(text)).is_sorted(), "{now:?} after {steps:#?}");
        assert!(
            self.held.iter().all(|name| now.iter().any(|(it, _)| it == name)),
            "{now:?} after {steps:#?}"
        );
        assert!(self.own_files.iter().all(|path| self.user.path(path).exists()), "{steps:#?}");
        assert!(state_in(&self.user.path("other")) == self.other_run, "{steps:#?}");
        events.into_iter().for_each(|what| self.count(what));
        self.committed = now;
    }
}

impl Asked {
    /// Without the saves that were refused, as a later save has their name. Those are still staged,
    /// and the user discards them.
    fn tidied(mut self, world: &mut World, node: usize, has_uploaded: bool) -> Self {
        let later = world
            .committed
            .iter()
            .find(|(name, _)| name == "best")
            .map(|(_, text)| text.parse::<usize>().unwrap());
        let is_refused =
            |save: &Save| save.name == "best" && Some(save.text.parse().unwrap()) < later;
        let refused = self.saves.iter().filter(|save| is_refused(save)).count();
        if has_uploaded {
            let cache = Cache::builder(world.user.path(&format!("node-{node}"))).open().unwrap();
            let store = cache.checkpoints(world.user.path("run")).uploads(false).open().unwrap();
            let staged =
                store.list().unwrap().into_iter().filter(|it| it.state == CheckpointState::Staged);
            assert_eq!(
                (staged.count(), store.discard("best").unwrap()),
                (refused, refused as u64),
                "{:#?}",
                world.steps
            );
            cache.close();
        }
        (0..refused).for_each(|_| world.count("refused"));
        self.saves.retain(|save| !is_refused(save));
        self
    }
}
