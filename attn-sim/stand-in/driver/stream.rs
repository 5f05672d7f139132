//! Streams and events.

use super::pointer::Out;
use super::queue::Ticket;
use super::{Driver, Handle, Result, Status};

pub(super) const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;
const NON_BLOCKING: u32 = 1;

pub(super) struct Stream {
    pub(super) context: Handle,
    pub(super) blocking: bool,
    pub(super) last: Option<Ticket>,
}

impl Stream {
    pub(super) fn new(context: Handle, blocking: bool) -> Self {
        Self { context, blocking, last: None }
    }
}

pub(super) struct Event {
    context: Handle,
    recorded: Option<Ticket>,
}

impl Driver {
    /// The stream that `handle` stands for, unless its context is spoilt.
    pub(super) fn resolve_stream(&mut self, handle: Handle) -> Result<Handle> {
        if handle > PER_THREAD {
            let context = self.streams.get(&handle).ok_or(Status::InvalidHandle)?.context;
            return self.check(context).map(|()| handle);
        }
        let context = self.current()?;
        if handle != PER_THREAD {
            return Ok(self.context(context)?.legacy_stream);
        }
        let fresh = self.new_handle();
        let handle = *self
            .context(context)?
            .per_thread_streams
            .entry(std::thread::current().id())
            .or_insert(fresh);
        self.streams.entry(handle).or_insert(Stream::new(context, true));
        Ok(handle)
    }

    pub(super) fn stream_context(&mut self, stream: Handle) -> Result<Handle> {
        self.resolve_stream(stream).map(|handle| self.streams[&handle].context)
    }

    fn create_stream(&mut self, result: Out<Handle>, flags: u32) -> Result {
        let (context, handle) = (self.current()?, self.new_handle());
        self.streams.insert(handle, Stream::new(context, flags & NON_BLOCKING == 0));
        result.set(handle)
    }

    fn event(&mut self, handle: Handle) -> Result<&mut Event> {
        Ok(self.events.get_mut(&handle).ok_or(Status::InvalidHandle)?)
    }

    fn wait_for_event(&mut self, handle: Handle) -> Result {
        let Event { context, recorded } = *self.event(handle)?;
        recorded.into_iter().for_each(|ticket| self.run_through(ticket));
        self.check(context)
    }
}

api! {
    fn cuStreamCreate(result: Out<Handle>, flags: u32) |driver| driver.create_stream(result, flags);
    fn cuStreamCreateWithPriority(result: Out<Handle>, flags: u32, _priority: i32) |driver| driver.create_stream(result, flags);
    fn cuStreamDestroy_v2(stream: Handle) |driver| {
        // Its work must still come before the legacy stream's.
        let gone = driver.streams.remove(&stream).ok_or(Status::InvalidHandle)?;
        gone.last.filter(|_| gone.blocking).into_iter().for_each(|ticket| driver.run_through(ticket));
        Ok(())
    };
    fn cuStreamSynchronize | cuStreamQuery(stream: Handle) |driver| driver.synchronise(stream).map(drop);
    fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) |driver| driver.resolve_stream(stream).and_then(|_| status.set(0));
    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) |driver| {
        let recorded = driver.event(event)?.recorded;
        driver.enqueue(stream, recorded, Box::new(|_| Ok(()))).map(drop)
    };
    fn cuEventCreate(result: Out<Handle>, _flags: u32) |driver| {
        let (context, handle) = (driver.current()?, driver.new_handle());
        driver.events.insert(handle, Event { context, recorded: None });
        result.set(handle)
    };
    fn cuEventDestroy_v2(event: Handle) |driver| Ok(driver.events.remove(&event).map(drop).ok_or(Status::InvalidHandle)?);
    fn cuEventRecord(event: Handle, stream: Handle) |driver| {
        if driver.event(event)?.context != driver.stream_context(stream)? {
            return Err(Status::InvalidHandle.because("the event and the stream belong to different contexts"));
        }
        driver.event(event)?.recorded = Some(driver.enqueue(stream, None, Box::new(|_| Ok(())))?);
        Ok(())
    };
    fn cuEventSynchronize | cuEventQuery(event: Handle) |driver| driver.wait_for_event(event);
    // The simulator knows nothing of time, and says so in a way that lets the program go on.
    fn cuEventElapsedTime | cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) |driver| {
        driver.wait_for_event(start).and(driver.wait_for_event(end)).and_then(|()| milliseconds.set(f32::NAN))
    };
}
