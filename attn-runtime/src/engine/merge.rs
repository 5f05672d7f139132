//! Launching a merge, and its backward pass.

use attn_spec::Entry;
use cudarc::driver::CudaStream;

use super::Engine;
use crate::Result;
use crate::current::RestoreContext;
use crate::launcher::argument;
use crate::request::{MergeBackwardRequest, MergeRequest};
use crate::stream::Stream;

impl Engine {
    /// Enqueues a merge on `stream`.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub unsafe fn merge(&self, stream: &CudaStream, request: &MergeRequest) -> Result<()> {
        let _restore = RestoreContext::after_using(stream.context());
        // SAFETY: passed on to the caller.
        unsafe { self.merge_on(Stream::Cudarc(stream), request) }
    }

    /// [`Self::merge`] on any stream. It leaves the stream's context current.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub(crate) unsafe fn merge_on(&self, stream: Stream, request: &MergeRequest) -> Result<()> {
        stream.check_context(self.context())?;
        let choice = self.selector.select_merge(request)?;
        // SAFETY: as in `launch_on`.
        let launcher = unsafe { self.launcher(choice, stream) }?;
        let params = request.params();
        launcher.enqueue(Entry::Merge, self.grid_for(request), [argument(&params); 2])
    }

    /// Enqueues the backward pass of a merge on `stream`.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub unsafe fn merge_backward(
        &self,
        stream: &CudaStream,
        request: &MergeBackwardRequest,
    ) -> Result<()> {
        let _restore = RestoreContext::after_using(stream.context());
        // SAFETY: passed on to the caller.
        unsafe { self.merge_backward_on(Stream::Cudarc(stream), request) }
    }

    /// [`Self::merge_backward`] on any stream. It leaves the stream's context current.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub(crate) unsafe fn merge_backward_on(
        &self,
        stream: Stream,
        request: &MergeBackwardRequest,
    ) -> Result<()> {
        stream.check_context(self.context())?;
        let choice = self.selector.select_merge_backward(request)?;
        // SAFETY: as in `launch_on`.
        let launcher = unsafe { self.launcher(choice, stream) }?;
        let merge = request.forward();
        let (params, gradients) = (merge.params(), request.params());
        let arguments = [argument(&params), argument(&gradients)];
        launcher.enqueue(Entry::MergeBackward, self.grid_for(&merge), arguments)
    }

    /// Any grid will do. This one fills the device.
    fn grid_for(&self, merge: &MergeRequest) -> [u32; 3] {
        let most = u64::from(self.selector.device.multiprocessors) * 16;
        [merge.rows().div_ceil(4).min(most) as u32, 1, 1]
    }
}
