//! `tailcut ls`.

use std::io::{self, BufWriter, Write};

use tailcut::{Refresh, blocking::Dataset, internal::one_line};

use super::{
    failure::{Failure, Outcome},
    options::{Options, Samples},
    output, recognised,
};

pub fn run(samples: &Samples, options: &Options) -> Outcome {
    let cache = options.cache_for_listings()?;
    let data =
        options.open(cache.dataset(&samples.dataset), samples.read_keys()?, Refresh::Auto)?;
    // The folder is given up at once, since a pager may keep this process for hours.
    drop(cache);
    recognised::in_full(&data, options.format()).for_each(output::note);
    write(&data, options.json).map_err(Failure::stdout)
}

/// Key by key, since there may be many millions.
fn write(data: &Dataset, json: bool) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let mut keys = (0..data.len()).filter_map(|index| data.key(index));
    if json {
        let recognised = data.recognised();
        let about = serde_json::json!({
            "samples": data.len(),
            "format": data.format(),
            "layout": recognised.layout,
            "splits": recognised.splits,
            "left_out": data.left_out(),
            "passed_over": recognised.left_out,
        });
        let about = about.to_string();
        write!(out, "{},\"keys\":[", &about[..about.len() - 1])?;
        for (at, key) in keys.enumerate() {
            out.write_all(if at == 0 { b"" } else { b"," })?;
            serde_json::to_writer(&mut out, &key)?;
        }
        writeln!(out, "]}}")?;
    } else {
        keys.try_for_each(|key| writeln!(out, "{}", one_line(&key)))?;
    }
    out.flush()
}
