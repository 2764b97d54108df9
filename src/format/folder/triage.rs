//! A folder's objects while they are being sorted out.

use bytes::Bytes;

use super::{
    FolderPlan, Halt, Inputs, LeftOut, Need, Outcome, RULES, Recognised, incomplete,
    names::{self, Role},
    refuse,
};
use crate::{
    Error, ErrorKind, Format,
    format::{shard::magic, stored::manifest::Manifest, stub},
    message::spelling::option,
};

/// Far more than a list of a million shards takes.
const MAX_SIDE_FILE: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub(super) struct File<'a> {
    pub number: u64,
    pub key: &'a str,
    /// The key without a URL's query.
    pub path: &'a str,
    /// Unknown for a key list.
    pub size: Option<u64>,
    pub role: Role,
}

impl<'a> File<'a> {
    pub fn folder(&self) -> &'a str {
        names::split(self.path).0
    }

    pub fn name(&self) -> &'a str {
        names::split(self.path).1
    }
}

pub(super) struct Triage<'a> {
    pub inputs: Inputs<'a>,
    /// For each object, unless it has been left out.
    roles: Vec<Option<Role>>,
    /// Objects that a writer's list has put in an order of its own.
    pub order: Vec<u64>,
    /// See [`FolderPlan::is_a_part`].
    pub is_a_part: bool,
    pub recognised: Recognised,
}

impl<'a> Triage<'a> {
    pub fn new(inputs: Inputs<'a>) -> Self {
        let role = |key| Some(names::role(path_of(&inputs, key)));
        let roles = inputs.objects.entries().map(|entry| role(entry.key)).collect();
        let recognised = Recognised { rules: RULES, ..Recognised::default() };
        Self { inputs, roles, order: Vec::new(), is_a_part: false, recognised }
    }

    fn file(&self, number: u64) -> Option<File<'a>> {
        let role = (*self.roles.get(number as usize)?)?;
        let entry = self.inputs.objects.entry(number)?;
        let path = path_of(&self.inputs, entry.key);
        Some(File { number, key: entry.key, path, size: entry.size, role })
    }

    /// Those that are still in.
    pub fn files(&self) -> impl Iterator<Item = File<'a>> + Clone {
        self.files_that(|_| true)
    }

    /// Quick where few have such a role.
    pub fn files_that(
        &self,
        is: impl Fn(Role) -> bool + Clone,
    ) -> impl Iterator<Item = File<'a>> + Clone {
        let numbers = (0..).zip(&self.roles).filter(move |(_, role)| role.is_some_and(&is));
        numbers.filter_map(|(number, _)| self.file(number))
    }

    pub fn has_role(&self, is: impl Fn(Role) -> bool) -> bool {
        self.roles.iter().flatten().any(|&role| is(role))
    }

    /// Those of a listing that are still in, under a folder.
    pub fn under(&self, folder: &str) -> impl Iterator<Item = File<'a>> + Clone {
        self.inputs.objects.starting_with(folder).filter_map(|number| self.file(number))
    }

    pub fn find(&self, key: &str) -> Option<File<'a>> {
        self.file(self.inputs.objects.find_object(key)?)
    }

    pub fn set_role(&mut self, file: &File<'_>, role: Role) {
        self.roles[file.number as usize] = Some(role);
    }

    /// Leaves out each file for which there is a reason.
    pub fn leave_out(&mut self, mut why: impl FnMut(&Self, &File<'a>) -> Option<&'static str>) {
        for number in 0..self.roles.len() as u64 {
            if let Some(file) = self.file(number)
                && let Some(why) = why(self, &file)
            {
                self.roles[number as usize] = None;
                LeftOut::note(&mut self.recognised.left_out, why, file.key);
            }
        }
    }

    /// The selected objects, and the side files of a listing.
    fn manifests(&self) -> impl Iterator<Item = &'a Manifest> + use<'a> {
        [self.inputs.objects].into_iter().chain(self.inputs.listing.map(|listing| listing.beside))
    }

    /// Every key that was seen, be it in or out.
    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.manifests().flat_map(|manifest| manifest.entries().map(|entry| entry.key))
    }

    /// The size of an object that was seen, be it in or out.
    pub fn size_of(&self, key: &str) -> Option<u64> {
        self.manifests().find_map(|manifest| manifest.entry(manifest.find_object(key)?)?.size)
    }

    pub fn exists(&self, key: &str) -> bool {
        self.size_of(key).is_some()
    }

    /// Whether Megatron's `.idx` lies beside this file.
    pub fn is_indexed(&self, file: &File<'_>) -> bool {
        names::megatron_index(file.path).is_some_and(|index| self.exists(&index))
    }

    /// Whether it was listed, and the user did not say that only a part is meant.
    pub fn is_meant_whole(&self) -> bool {
        self.inputs.listing.is_some_and(|listing| !listing.is_a_part)
    }

    /// Whether the user would miss an object that is not there.
    pub fn wants(&self, key: &str) -> bool {
        self.inputs.listing.is_some_and(|listing| !listing.is_a_part && (listing.selects)(key))
    }

    /// Up to `most` bytes of each, all asked for at once.
    pub fn starts(&self, keys: &[&str], most: u64) -> Outcome<Vec<Bytes>> {
        let (mut needs, mut starts) = (Vec::new(), Vec::new());
        for &key in keys {
            let bytes = self.size_of(key).map_or(most, |size| size.min(most));
            match self.inputs.read.get(key) {
                Some(start) if start.len() as u64 >= bytes => starts.push(start.clone()),
                _ if bytes == 0 => starts.push(Bytes::new()),
                _ => needs.push(Need { key: key.to_owned(), bytes }),
            }
        }
        if needs.is_empty() { Ok(starts) } else { Err(Halt::Needs(needs)) }
    }

    /// Enough of a file to tell its format.
    pub fn head_of(&self, file: &File<'_>) -> Outcome<Bytes> {
        let is_bzip2 = file.path.ends_with(".bz2");
        let most = if is_bzip2 { magic::BZIP2_MAGIC_BYTES } else { magic::MAGIC_BYTES };
        let head = self.starts(&[file.key], most)?.swap_remove(0);
        refuse_stub(file.key, &head).map(|()| head)
    }

    pub fn side_files(&self, keys: &[&str]) -> Outcome<Vec<Bytes>> {
        if let Some(key) = keys.iter().find(|key| self.size_of(key) > Some(MAX_SIDE_FILE)) {
            return refuse(format_args!(
                "holds {key}, which is over 1 GiB; leave it out with {}",
                option("exclude")
            ));
        }
        let all = self.starts(keys, MAX_SIDE_FILE)?;
        keys.iter().zip(&all).try_for_each(|(key, it)| refuse_stub(key, it)).map(|()| all)
    }

    pub fn into_plan(mut self, format: Format) -> Outcome<FolderPlan> {
        if self.roles.iter().all(Option::is_none) {
            let reasons = self.recognised.left_out.iter();
            let reasons = reasons.map(|it| format!("{} ({})", it.example, it.why));
            return Err(Halt::Refused(Error::new(
                ErrorKind::NotFound,
                format_args!(
                    "has no samples: all is left out, such as {}; check the path and the format, or name what to read with {}",
                    crate::message::words::some_of(reasons, 3),
                    option("include")
                ),
            )));
        }
        let is_whole = self.order.is_empty() && self.roles.iter().all(Option::is_some);
        let all = self.order.iter().copied().chain(0..self.roles.len() as u64);
        let kept = all.filter(|&number| self.roles[number as usize].take().is_some());
        let objects = (!is_whole).then(|| kept.collect());
        Ok(FolderPlan { format, objects, is_a_part: self.is_a_part, recognised: self.recognised })
    }
}

fn path_of<'a>(inputs: &Inputs<'_>, key: &'a str) -> &'a str {
    key.split_once('?').filter(|_| inputs.is_on_the_web).map_or(key, |(path, _)| path)
}

fn refuse_stub(key: &str, content: &[u8]) -> Outcome<()> {
    stub::check(content).or_else(|error| incomplete(format_args!("holds {key}, which {error}")))
}
