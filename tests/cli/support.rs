//! A folder to run the program in, and ways to edit the models there.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// A quick job on the copy of the built-in model.
pub const QUICK: &str = "--model tiny --calibration text.jsonl --samples 8 --seq-len 64";
pub const QUERY: &str = "model.layers.1.self_attn.q_proj.weight";
pub const DOWN: &str = "model.layers.1.mlp.down_proj.weight";

#[derive(Clone, PartialEq, Debug)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn values(&self) -> Vec<f32> {
        let pairs = self.bytes.as_chunks().0.iter();
        match self.dtype {
            Dtype::BF16 => pairs.map(|&pair| half::bf16::from_le_bytes(pair).to_f32()).collect(),
            Dtype::F16 => pairs.map(|&pair| half::f16::from_le_bytes(pair).to_f32()).collect(),
            _ => self.bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect(),
        }
    }

    pub fn store(&mut self, dtype: Dtype, values: Vec<f32>) {
        let encode = |value| match dtype {
            Dtype::BF16 => half::bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => half::f16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        (self.dtype, self.bytes) = (dtype, values.into_iter().flat_map(encode).collect());
    }

    pub fn zeros(&self) -> f64 {
        self.values().iter().filter(|&&value| value == 0.0).count() as f64 / self.values().len() as f64
    }
}

pub type Tensors = BTreeMap<String, Tensor>;

/// Holds the model `tiny` and its `text.jsonl`.
pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(tempfile::tempdir().unwrap());
        fs::create_dir(sandbox.path("tiny")).unwrap();
        for file in Path::new(ROOT).join("host/assets/tiny-llama").read_dir().unwrap().map(Result::unwrap) {
            fs::copy(file.path(), sandbox.path("tiny").join(file.file_name())).unwrap();
        }
        fs::rename(sandbox.path("tiny/stories.jsonl"), sandbox.path("text.jsonl")).unwrap();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn list(&self, folder: &str) -> Vec<String> {
        let mut names: Vec<_> = self
            .path(folder)
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// The program, cut off from the network and the user's cache.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tb-prune"));
        command.args(arguments.split_whitespace()).current_dir(self.0.path());
        command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", self.path("cache"));
        command
    }

    pub fn run(&self, arguments: &str) -> Output {
        self.command(arguments).output().unwrap()
    }

    /// Gives stdout and stderr of a run that must succeed.
    pub fn succeed(&self, arguments: &str) -> [String; 2] {
        self.succeed_with(arguments, &[])
    }

    /// As `succeed`, with further arguments that are not split at their spaces.
    pub fn succeed_with(&self, arguments: &str, whole: &[&str]) -> [String; 2] {
        let Output { status, stdout, stderr } = self.command(arguments).args(whole).output().unwrap();
        let streams = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(status.success(), "{arguments} {whole:?}: {streams:?}");
        streams
    }

    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.succeed(&format!("{arguments} --json"))[0]).unwrap()
    }

    /// Has `generate` continue the first story after these words, and gives its answer. The built-in model is sure only
    /// inside a story: after other prompts its tokens are nearly tied, and rounding picks among them.
    pub fn continue_story(&self, arguments: &str, words: &str) -> Value {
        let rows = self.read("text.jsonl");
        let first: Value = serde_json::Deserializer::from_slice(&rows).into_iter().next().unwrap().unwrap();
        let prompt = first["text"].as_str().unwrap().split_inclusive(words).next().unwrap();
        serde_json::from_str(&self.succeed_with(&format!("generate {arguments} --json --prompt"), &[prompt])[0])
            .unwrap()
    }

    /// A run must end with this status, say these words, and leave the folder as it was.
    #[track_caller]
    pub fn fail(&self, arguments: &str, status: i32, words: &[&str]) {
        let (before, output) = (self.list("."), self.run(arguments));
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "{arguments}: {said}");
        assert!(words.iter().all(|word| said.contains(word)), "{arguments}: wanted {words:?} in {said}");
        assert_eq!(self.list("."), before, "{arguments}");
    }

    pub fn tensors(&self, file: &str) -> Tensors {
        let bytes = self.read(file);
        let own =
            |view: TensorView| Tensor { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() };
        SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| (name, own(view))).collect()
    }

    pub fn save(&self, file: &str, tensors: &Tensors) {
        let views = tensors
            .iter()
            .map(|(name, tensor)| (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap()));
        self.write(file, safetensors::serialize(views, None).unwrap());
    }

    pub fn edit_tensors(&self, folder: &str, edit: impl FnOnce(&mut Tensors)) {
        let mut tensors = self.tensors(&format!("{folder}/model.safetensors"));
        edit(&mut tensors);
        self.save(&format!("{folder}/model.safetensors"), &tensors);
    }

    pub fn set_config(&self, key: &str, value: Value) {
        let mut config: Value = serde_json::from_slice(&self.read("tiny/config.json")).unwrap();
        config[key] = value;
        self.write("tiny/config.json", config.to_string());
    }

    /// Splits `tiny` into the shards `a` and `b`.
    pub fn shard(&self) {
        let mut first = self.tensors("tiny/model.safetensors");
        let second = first.split_off(QUERY);
        let mut weight_map = BTreeMap::new();
        for (file, tensors) in [("a.safetensors", &first), ("b.safetensors", &second)] {
            self.save(&format!("tiny/{file}"), tensors);
            weight_map.extend(tensors.keys().map(|name| (name, file)));
        }
        self.write("tiny/model.safetensors.index.json", serde_json::json!({ "weight_map": weight_map }).to_string());
        fs::remove_file(self.path("tiny/model.safetensors")).unwrap();
    }
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// The JSON index at the end of a `.tbm`.
pub fn index_of(bundle: &[u8]) -> Value {
    let (rest, length) = bundle.split_last_chunk().unwrap();
    serde_json::from_slice(&rest[rest.len() - u32::from_le_bytes(*length) as usize..]).unwrap()
}
