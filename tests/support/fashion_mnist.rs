//! Fashion-MNIST, from Debian's `dataset-fashion-mnist`, as one image file a sample.

use std::{fs::File, io::Read, path::Path};

use flate2::read::GzDecoder;

const FOLDER: &str = "/usr/share/datasets/fashion-mnist";
const SIDE: usize = 28;

/// By label.
pub const CLASSES: [&str; 10] = [
    "t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot",
];

/// The 60,000 training images: each one's key, `CLASS/NUMBER.pgm`, and its bytes.
pub fn training_images() -> Vec<(String, Vec<u8>)> {
    let labels = read("train-labels-idx1-ubyte.gz", &[60_000]);
    let pixels = read("train-images-idx3-ubyte.gz", &[60_000, SIDE, SIDE]);
    let header = format!("P5\n{SIDE} {SIDE}\n255\n");
    (labels.iter().zip(pixels.chunks(SIDE * SIDE)).enumerate())
        .map(|(number, (&label, pixels))| {
            let key = format!("{}/{number:05}.pgm", CLASSES[usize::from(label)]);
            (key, [header.as_bytes(), pixels].concat())
        })
        .collect()
}

/// The values of an IDX file of bytes that has this shape.
fn read(name: &str, shape: &[usize]) -> Vec<u8> {
    let path = Path::new(FOLDER).join(name);
    let file = File::open(&path)
        .unwrap_or_else(|cause| panic!("cannot read {path:?}: {cause}; run scripts/test"));
    let mut bytes = Vec::new();
    GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
    let mut header = vec![0, 0, 8, shape.len() as u8];
    header.extend(shape.iter().flat_map(|&length| (length as u32).to_be_bytes()));
    let values = bytes.strip_prefix(&header[..]).expect("the file has another shape");
    assert_eq!(values.len(), shape.iter().product::<usize>());
    values.to_vec()
}
