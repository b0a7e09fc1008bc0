//! Replays a repeated sequence of launches as one CUDA graph.

use std::cell::RefCell;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use cust::stream::Stream;
use cust::sys::{self, CUgraphExec, CUstreamCaptureMode};

use super::driver::{check, instantiate};
use super::errors::Explain;
use crate::device::Op;
use crate::types::Result;

/// The graphs of the recordings that are alive. A decoder has one for each size of its batch.
#[derive(Default)]
pub struct Graphs {
    known: RefCell<Vec<Known>>,
}

/// A recording that has been launched, and its graph from the second time on.
type Known = (Weak<[Op]>, Option<Graph>);

struct Graph(CUgraphExec);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is this one's own, and the driver lets a launch that is under way finish.
        unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}

impl Graphs {
    /// Launches a recording. The first time, its kernels are launched one by one, which also loads them.
    /// `launch_each` is told whether they are being captured.
    pub fn launch(&self, ops: &Arc<[Op]>, stream: &Stream, launch_each: impl Fn(bool) -> Result<()>) -> Result<()> {
        let mut all = self.known.borrow_mut();
        let Some((_, known)) = all.iter_mut().find(|(own, _)| std::ptr::addr_eq(own.as_ptr(), Arc::as_ptr(ops))) else {
            all.retain(|(own, _)| own.strong_count() > 0);
            all.push((Arc::downgrade(ops), None));
            return launch_each(false);
        };
        let graph = match known {
            Some(graph) => graph,
            None => known.insert(self.capture(stream, launch_each)?),
        };
        // SAFETY: the graph holds the caller's launches.
        check(unsafe { sys::cuGraphLaunch(graph.0, stream.as_inner()) }).doing("starting a graph")
    }

    fn capture(&self, stream: &Stream, launch_each: impl Fn(bool) -> Result<()>) -> Result<Graph> {
        const DOING: &str = "making a graph";
        let (mode, mut graph) = (CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, null_mut());
        // SAFETY: the capture ends on every path, and its graph is destroyed once, after its last use.
        unsafe {
            check(sys::cuStreamBeginCapture_v2(stream.as_inner(), mode)).doing(DOING)?;
            let launched = launch_each(true);
            check(sys::cuStreamEndCapture(stream.as_inner(), &mut graph)).doing(DOING)?;
            let executable = launched.and_then(|()| instantiate(graph).map(Graph).doing(DOING));
            sys::cuGraphDestroy(graph);
            executable
        }
    }
}
