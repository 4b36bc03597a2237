"""What is done with a TFLite file once the converter has made it. These modules are imported only in the worker."""
