from gateway.runtime.workers.worker_process import WorkerProcess

Child = WorkerProcess  # ALIAS: child.Child -> worker_process.WorkerProcess (delete this file)
