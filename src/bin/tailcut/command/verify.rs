//! `tailcut verify`.

use std::{ffi::OsString, path::PathBuf};

use tailcut::{Verified, internal::verify_staging};

use super::{
    failure::{Failure, Outcome},
    options::Options,
    output,
    words::{count, number},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Check this dataset, fetched URL or store of checkpoints alone
    dataset: Option<OsString>,
    /// Check the checkpoints in this staging folder too
    #[arg(long, env = "TAILCUT_STAGING_DIR", value_name = "FOLDER")]
    staging_dir: Option<PathBuf>,
}

pub fn run(Arguments { dataset, staging_dir }: &Arguments, options: &Options) -> Outcome {
    let mut verified = Verified::default();
    if let Some(cache) = options.existing_cache_on_disk()? {
        let bar = output::bar("verifying", 0, "segments");
        verified = cache.verify(dataset.as_deref(), move |done, segments| {
            bar.set_length(segments);
            bar.set_position(done);
        })?;
    }
    if let Some(folder) = staging_dir {
        verified = verified + verify_staging(folder, dataset.as_deref())?;
    }
    let (checked, damaged) = (count(verified.checked, "record"), number(verified.damaged));
    let printed = options.print(&verified, &format!("checked {checked}: {damaged} damaged"));
    if let Some(dataset) = dataset.as_ref().filter(|_| verified.checked == 0) {
        let name = dataset.display();
        output::note(format_args!("{name} is not cached; \"tailcut status\" shows what is"));
    }
    let evicted = match verified.evicted {
        _ if verified.damaged == 0 => return printed,
        0 => "nothing".to_owned(),
        evicted => {
            count(evicted, "record") + "; \"tailcut warm\", or the next fetch, brings them again"
        }
    };
    let found = count(verified.damaged, "damaged record");
    Err(Failure::new(format_args!("found {found}, and evicted {evicted}")))
}
