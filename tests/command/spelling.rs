//! Messages name options as their reader writes them.

use std::{fs, path::Path};

use crate::user::{User, walk};

/// The code of the files below `folder` that end so, without comments and tests.
fn code(folder: &str, ending: &str) -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let read = |path: &Path| {
        let name = path.strip_prefix(root).ok()?.to_str()?.to_owned();
        let wanted = name.ends_with(ending) && !name.contains("/tests") && !name.contains("/bin/");
        let text = fs::read_to_string(path).ok().filter(|_| wanted)?;
        let text = text.split("#[cfg(test)]\nmod tests {").next()?.replace("\\\n", "");
        let is_code =
            |line: &&str| !["//", "# "].iter().any(|it| line.trim_start().starts_with(it));
        Some((name, text.lines().filter(is_code).collect::<Vec<_>>().join("\n")))
    };
    walk(&root.join(folder)).iter().filter_map(|path| read(path)).collect()
}

#[test]
fn only_the_command_writes_flags_into_messages() {
    let files = [code("src", ".rs"), code("python/src", ".rs"), code("python/tailcut", ".py")];
    let mut flags = Vec::new();
    for (name, code) in files.concat() {
        for line in code.lines() {
            for (at, _) in line.match_indices("--") {
                let (before, after) = line.split_at(at);
                let is_flag = after[2..].starts_with(|c: char| c.is_ascii_lowercase());
                // An argument for a child process, or part of a whole command in quotes.
                let quoted = before.rsplit(['"', '`']).next().unwrap();
                let is_argument =
                    quoted.is_empty() && !after.split('"').next().unwrap().contains(' ');
                let is_command =
                    ["tailcut ", "aws ", "tar ", "srun "].iter().any(|it| quoted.starts_with(it));
                if is_flag && !is_argument && !is_command {
                    flags.push(format!("{name}: {}", line.trim()));
                }
            }
        }
    }
    assert!(flags.is_empty(), "use spelling::option: {flags:#?}");
}

#[test]
fn every_option_in_a_message_exists() {
    let reference = include_str!("../../docs/commands.md");
    let python: String = code("python/tailcut", ".py").into_iter().map(|(_, code)| code).collect();
    let mut named = 0;
    for (name, code) in code("src", ".rs") {
        let calls = code.split("option(\"").collect::<Vec<_>>();
        for pair in calls.windows(2).filter(|pair| !pair[0].ends_with('_')) {
            let keyword = pair[1].split('"').next().unwrap();
            let flag = format!("--{}", keyword.replace('_', "-"));
            let is_keyword = python.contains(&format!(" {keyword}: "));
            assert!(reference.contains(&flag) || is_keyword, "{keyword} in {name}");
            named += 1;
        }
    }
    assert!(named > 20);
}

#[test]
fn the_command_names_flags() {
    let user = User::new();
    user.write("corpus/train.bin", [0; 64]);
    user.run("ls corpus").fails(2, &["give --dtype and --sequence-length", "--format files"]);
}
