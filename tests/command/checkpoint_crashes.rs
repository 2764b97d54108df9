//! A kill or a power cut at every step of a save, an upload, a commit and a pruning.

use std::{collections::BTreeSet, fs};

use tailcut::blocking::Cache;

use crate::{
    checkpoints::{state, state_in},
    crash_points::{Disk, Loss, Tree, restore},
    user::{User, walk},
};

/// What the store and the node are left with. They may lose power apart.
const LOSSES: [(Loss, Loss); 5] = [
    (Loss::Nothing, Loss::Nothing),
    (Loss::Bytes, Loss::Bytes),
    (Loss::NamesAndBytes, Loss::NamesAndBytes),
    (Loss::NamesAndBytes, Loss::Nothing),
    (Loss::Nothing, Loss::NamesAndBytes),
];

#[test]
fn a_crash_at_any_step_of_a_save_and_a_pruning_loses_nothing_and_shows_no_half() {
    crash_at_every_step("step-2", "--keep 1", None);
}

#[test]
fn a_crash_at_any_step_of_an_overwrite_from_a_staging_folder_loses_nothing_and_shows_no_half() {
    crash_at_every_step(
        "step-1 --overwrite --staging-dir node/staging",
        "--staging-dir node/staging",
        Some("node/staging"),
    );
}

fn crash_at_every_step(saving: &str, flush: &str, staging: Option<&str>) {
    let user = User::new().with("TAILCUT_CACHE_DIR", "node/cache");
    let (root, old, new) = (user.path(""), state(&user, "one", 100), state(&user, "two", 100));
    user.run("checkpoint put store step-1 one --cache-size 0").succeeds();
    let mut disk = Disk::default();
    disk.sync_all(&root);

    // Each with whether the save had returned by then.
    let mut crashes = BTreeSet::<(Tree, Tree, bool)>::new();
    for (line, staged) in
        [(format!("put store {saving} two --no-wait"), false), (format!("flush {flush}"), true)]
    {
        disk.step_through(user.command(&format!("checkpoint {line}")), &root, |disk| {
            crashes.extend(LOSSES.map(|(store, node)| {
                (disk.left(&root, "store", store), disk.left(&root, "node", node), staged)
            }));
        });
    }
    let models = walk(&user.path("store")).into_iter().filter(|path| path.ends_with("model.pt"));
    assert_eq!(models.count(), 1);
    assert!(crashes.len() > 50, "only {} states were seen", crashes.len());

    let elsewhere = Cache::builder(user.path("other")).capacity(0).open().unwrap();
    let latest = || {
        let _ = fs::remove_dir_all(user.path("loaded"));
        let reader = elsewhere.checkpoints(user.path("store")).uploads(false).open().unwrap();
        reader.copy_to("latest", user.path("loaded")).unwrap();
        state_in(&user.path("loaded"))
    };
    for (store, node, staged) in &crashes {
        let names: Vec<_> = store.keys().chain(node.keys()).collect();
        restore(&root, &["store", "node"], &[store, node]);
        assert!([&old, &new].contains(&&latest()), "{names:#?}");

        let cache = Cache::builder(user.path("node/cache")).open().unwrap();
        let builder = cache.checkpoints(user.path("store")).flush(false, false);
        let builder =
            staging.into_iter().fold(builder, |it, folder| it.staging_dir(user.path(folder)));
        builder.open().unwrap().wait().unwrap_or_else(|error| panic!("{error}: {names:#?}"));
        cache.close();
        let found = latest();
        assert!(found == new || (found == old && !staged), "{names:#?}");
        // Nothing of a draft stays on the node.
        let kept = walk(&user.path("node")).iter().any(|path| path.ends_with("model.pt"));
        assert!(!kept || found == new, "{names:#?}");
    }
}
