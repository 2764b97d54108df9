//! A ledger or a loader state is refused, or leads to an epoch in which each sample has its bytes.

use std::{path::Path, sync::LazyLock};

use super::memory::Memory;
use crate::{
    LoaderBuilder, LoaderState, OnLate, Shuffle,
    blocking::{Cache, Dataset, Loader},
};

const SAMPLES: u64 = 12;

/// Sample `n` is the number `n`, in three shards.
static DATA: LazyLock<Dataset> = LazyLock::new(|| {
    let shard = |first: u64| {
        let lines: String = (first..first + 4).map(|index| format!("{index}\n")).collect();
        (format!("{first}.jsonl"), lines.into())
    };
    let objects = (0..SAMPLES).step_by(4).map(shard).collect();
    let cache = Cache::builder("").capacity(0).open().expect("it needs no folder");
    cache.dataset_from(Memory { name: "numbers".into(), objects }).open().expect("it is sound")
});

fn loader(shuffle: Shuffle) -> LoaderBuilder<Loader> {
    DATA.loader().shuffle(shuffle).batch_size(2).on_late(OnLate::Wait).epochs(1)
}

fn serve(loader: &mut Loader, epoch: u64) {
    let samples = loader.epoch(epoch).map_while(Result::ok).flatten();
    for (served, sample) in (1..).zip(samples) {
        assert_eq!(*sample.data(), sample.index().to_string());
        assert!(served <= SAMPLES);
    }
    LoaderState::from_json(&loader.state().to_json()).expect("a loader's own state can be read");
}

/// Reports on the bytes as a ledger and replays it. It is written to the empty folder `scratch`.
pub fn ledger(bytes: &[u8], scratch: &Path) {
    let path = scratch.join("ledger");
    std::fs::write(&path, bytes).expect("the scratch folder can be written");
    if let Ok(report) = crate::Report::read([&path]) {
        drop((report.to_string(), serde_json::to_string(&report), report.to_html()));
    }
    let whole = loader(Shuffle::Full).replay(path);
    for builder in [whole.clone().shard(1, 2), whole.clone().eval(true), whole] {
        let Ok(mut loader) = builder.build() else { continue };
        for epoch in loader.recorded_epochs().into_iter().take(3) {
            serve(&mut loader, epoch);
        }
    }
}

/// Resumes from the states that the bytes hold, one a line, on several world sizes.
pub fn loader_state(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let states: Vec<_> = text.lines().flat_map(LoaderState::from_json).collect();
    let Some(first) = states.first() else { return };
    let _ = (first.rank(), first.served(), first.replaced());
    for (rank, world_size) in [(0, 1), (1, 2), (2, 3)] {
        let builder = loader(first.run.shuffle).shard(rank, world_size);
        if let Ok(mut loader) = builder.resume_all(states.clone()).build() {
            serve(&mut loader, first.epoch());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::seeds::try_seeds;

    const SHUFFLES: [Shuffle; 3] = [Shuffle::Full, Shuffle::Blocks, Shuffle::None];

    /// The states of all ranks, each after one batch.
    fn states(shuffle: Shuffle, world_size: u64) -> Vec<LoaderState> {
        let state = |rank| {
            let mut loader = loader(shuffle).shard(rank, world_size).build().unwrap();
            loader.epoch(1).next().unwrap().unwrap();
            loader.state()
        };
        (0..world_size).map(state).collect()
    }

    #[test]
    fn the_seeds_of_loader_state_pass() {
        let mut jobs: Vec<_> =
            SHUFFLES.iter().flat_map(|&s| [states(s, 1), states(s, 2)]).collect();
        let moved = loader(Shuffle::Full).resume_all(states(Shuffle::Full, 3)).build().unwrap();
        jobs.push(vec![moved.state()]);
        let texts =
            jobs.iter().map(|job| job.iter().map(|s| s.to_json() + "\n").collect::<String>());
        let seeds = texts.flat_map(|text| [text.replacen("\"late\":[]", "\"late\":[0]", 1), text]);
        try_seeds("loader_state", seeds.map(String::into_bytes), loader_state);
    }

    #[test]
    fn the_seeds_of_ledger_pass() {
        let scratch = tempfile::tempdir().unwrap();
        let events = [
            r#"{"event":"late","rank":1,"epoch":1,"at":2,"position":2,"index":0,"key":"a"}"#,
            r#"{"event":"late","rank":1,"epoch":1,"at":2,"position":3,"index":0,"key":"a"}"#,
            r#"{"event":"swap","rank":1,"epoch":1,"at":3,"position":2,"index":0,"key":"a"}"#,
            r#"{"event":"replace","rank":1,"epoch":1,"at":5,"position":3,"index":0,"key":"a","stand_in":4,"stand_in_key":"b"}"#,
        ];
        let written = |shuffle: Shuffle, earlier_ranks| {
            let path = scratch.path().join(format!("{shuffle:?} {earlier_ranks}"));
            let builder = loader(shuffle).shard(1, 2).ledger(&path);
            let builder = match earlier_ranks {
                0 => builder,
                ranks => builder.resume_all(states(shuffle, ranks)),
            };
            serve(&mut builder.build().unwrap(), 1);
            let events = if earlier_ranks == 3 { &events[..0] } else { &events };
            let text = std::fs::read_to_string(&path).unwrap() + &events.join("\n");
            std::fs::write(&path, &text).unwrap();
            let mut replayed = loader(shuffle).replay(&path).build().unwrap();
            assert!(replayed.epoch(1).all(|batch| batch.is_ok()));
            text.into_bytes()
        };
        let seeds = SHUFFLES.iter().flat_map(|&shuffle| [written(shuffle, 0), written(shuffle, 2)]);
        let seeds = seeds.chain([written(Shuffle::Full, 3)]);
        try_seeds("ledger", seeds, |bytes| ledger(bytes, scratch.path()));
    }
}
